"""A key is a path through the state, with `/` between its levels.

A level is a dict's string, `#3` for a dict's integer, `[3]` in a list, `(3)` in a tuple, or `@3`
for one rank's own value.
"""

import functools
import re
from typing import Any
from urllib.parse import unquote

from .._errors import InvalidError

MAX_DEPTH = 100
# A value under this describes the rest of its key. No key of a state can start with it.
ANNOTATIONS = "%about/"

_RESERVED = re.compile(r"[%/]|^[\[(#@]")
_NUMBERED = re.compile(r"([\[(#@])(-?[0-9]+)[\])]?")


def below(key: str, level: str) -> str:
    return f"{key}/{level}" if key else level


@functools.lru_cache(4096)
def _escaped(name: str) -> str:
    return _RESERVED.sub(lambda found: f"%{ord(found[0]):02X}", name)


def of_name(key: str, name: object) -> str:
    """The key of a dict's entry."""
    if isinstance(name, str) and (name or key):
        return below(key, _escaped(name))
    if type(name) is int:
        return below(key, f"#{name}")
    raise InvalidError(f"{key or 'the state'} has the key {name!r}; use a string or an integer")


def of_item(key: str, items: object, index: int) -> str:
    return below(key, f"({index})" if isinstance(items, tuple) else f"[{index}]")


def parse(level: str) -> tuple[str, Any]:
    """A level's mark, which is empty for a string, and its name or number."""
    numbered = _NUMBERED.fullmatch(level)
    return (numbered[1], int(numbered[2])) if numbered else ("", unquote(level))


def too_deep(key: str) -> InvalidError:
    return InvalidError(
        f"{key[:80]} is nested more than {MAX_DEPTH} levels deep, or contains itself"
    )
