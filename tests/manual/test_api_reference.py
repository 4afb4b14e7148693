"""`docs/api.md` is what the docstrings and the commands' help say today."""

import inspect

import shardmill
from support import api_reference


def test_the_page_is_current():
    written = api_reference.PAGE.read_text(encoding="utf-8").splitlines()
    assert written == api_reference.generate().splitlines(), "run `make docs`"


def test_it_has_every_public_name_and_member():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    missing = []
    for name in set(shardmill.__all__) - {"__version__"}:
        offered = getattr(shardmill, name)
        section = page.partition(f"\n### `{name}`\n")[2].partition("\n### ")[0]
        members = vars(offered) if inspect.isclass(offered) else []
        missing += [] if section else [name]
        missing += [
            f"{name}.{member}"
            for member in members
            if not member.startswith("_")
            and f"#### `{name}.{member}`" not in section
            and f"- `{member}` (" not in section
        ]
    assert missing == []
