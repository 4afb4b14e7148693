"""Writes `docs/api.md` from the package's docstrings and the commands' help. `make docs` runs it.

The Python source is parsed and not imported, so that no framework need be installed.
"""

import ast
import functools
import re
import subprocess
import sys
import textwrap
from itertools import pairwise

from .paths import ROOT

PAGE = ROOT / "docs/api.md"
INTRODUCTION = """\
# API reference

`make docs` generates this page from the docstrings and from each command's `--help`.
Edit those, and not this file. The [README](../README.md#manual) lists the guides.
"""
# Each public module, and the module whose `__all__` lists its names.
MODULES = {
    "shardmill": "shardmill._api",
    "shardmill.dcp": "shardmill.dcp",
    **{
        f"shardmill.integrations.{name}": f"shardmill.integrations.{name}"
        for name in ("transformers", "lightning", "accelerate", "torchtitan", "megatron", "jax")
    },
}
# Only a framework calls these methods of an integration.
HOOKS = re.compile(r"on_\w+|get_\w+|set_initial_\w+|evaluation_loop|maybe_wait_for_saving")
# Users get these objects from calls, and never construct them.
RESULTS = ("Saving", "Snapshot", "PreparedLoader")
# Every command has these flags, so only the top one lists them.
GLOBAL_FLAGS = ("--json", "-h, --help")


class Module:
    """A parsed module of the package."""

    def __init__(self, name):
        path = ROOT / "python" / name.replace(".", "/")
        self.package = name if path.is_dir() else name.rpartition(".")[0]
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        text = file.read_text(encoding="utf-8")
        self.lines, self.tree = text.splitlines(), ast.parse(text)

    def public_names(self):
        assignments = (node for node in self.tree.body if isinstance(node, ast.Assign))
        listed = next(node for node in assignments if ast.unparse(node.targets[0]) == "__all__")
        return [name for name in ast.literal_eval(listed.value) if not name.startswith("_")]

    def find(self, name):
        """The module that defines `name` and the definition, following relative imports."""
        for node in reversed(self.tree.body):
            if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
                return self, node
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ImportFrom) and name in [it.name for it in node.names]:
                parent = self.package.rsplit(".", node.level - 1)[0]
                return parse(f"{parent}.{node.module}").find(name)
        raise LookupError(f"{self.package} does not define {name}")

    def comment_above(self, node):
        """The text of the `#:` lines that document an attribute."""
        found = []
        for line in reversed(self.lines[: node.lineno - 1]):
            if not line.lstrip().startswith("#:"):
                break
            found.insert(0, line.lstrip().removeprefix("#:").strip())
        return " ".join(found)


parse = functools.cache(Module)


def type_of(annotation):
    is_literal = isinstance(annotation, ast.Constant)
    return str(annotation.value) if is_literal else ast.unparse(annotation)


def keys_of(module, name):
    """The keys of a `TypedDict` and of its bases, as keyword parameters."""
    module, node = module.find(name)
    bases = [base.id for base in node.bases if base.id != "TypedDict"]
    fields = [it for it in node.body if isinstance(it, ast.AnnAssign)]
    inherited = [key for base in bases for key in keys_of(module, base)]
    return inherited + [f"{it.target.id}: {type_of(it.annotation)} = ..." for it in fields]


def parameter(node, default=None, stars=""):
    typed = f": {type_of(node.annotation)}" if node.annotation else ""
    return stars + node.arg + typed + (f" = {ast.unparse(default)}" if default else "")


def signature(module, name, function):
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    pairs = zip(positional, defaults, strict=True)
    parts = [parameter(node, default) for node, default in pairs if node.arg not in ("self", "cls")]

    keywords = list(map(parameter, given.kwonlyargs, given.kw_defaults))
    rest = [parameter(given.kwarg, stars="**")] if given.kwarg else []
    if rest and (unpacked := re.search(r"Unpack\[(\w+)\]", rest[0])):
        keywords, rest = keywords + keys_of(module, unpacked[1]), []
    if given.vararg:
        parts.append(parameter(given.vararg, stars="*"))
    elif keywords:
        parts.append("*")
    parts += keywords + rest

    result = type_of(function.returns) if function.returns else "None"
    arrow = "" if result == "None" else f" -> {result}"
    text = f"{name}({', '.join(parts)}){arrow}"
    if len(text) > 100:
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){arrow}"])
    return f"```pyi\n{text}\n```"


def escape(text):
    """Keeps Markdown from reading marks that are outside code spans."""
    parts = re.split(r"(`[^`]*`)", text)
    return "".join(it if it.startswith("`") else re.sub(r"([*<])", r"\\\1", it) for it in parts)


def docstring(node):
    """A docstring as Markdown: examples become blocks, and sections such as `Args:` lists."""
    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif re.fullmatch(r"[A-Z][\w ]*:", title) and body.startswith("    "):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            entries = [" ".join(entry.split()) for entry in entries]
            named = [re.sub(r"^(\*{0,2}\w[\w./]*(?:, \w+)*):", r"`\1`:", it) for it in entries]
            yield f"**{title}**\n\n" + "\n".join(f"- {escape(entry)}" for entry in named)
        elif paragraph:
            yield escape(paragraph)


def is_property(function):
    return any(ast.unparse(it).endswith("property") for it in function.decorator_list)


def attributes(module, node, constructor):
    """A class's fields, its typed attributes and its properties, each with its description."""
    for field, after in pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign):
            described = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            text = after.value.value if described else module.comment_above(field)
            yield field.target.id, type_of(field.annotation), text
        elif isinstance(field, ast.FunctionDef) and is_property(field):
            yield field.name, type_of(field.returns), ast.get_docstring(field) or ""
    for field in constructor.body if constructor else []:
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Attribute):
            yield field.target.attr, type_of(field.annotation), module.comment_above(field)


def describe(module, name, node, level):
    """The paragraphs on a function, or on a class and its members."""
    yield f"{'#' * level} `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield signature(module, node.name, node)
        yield from docstring(node)
        return

    members = {it.name: it for it in node.body if isinstance(it, ast.ClassDef | ast.FunctionDef)}
    constructor = members.get("__init__")
    if constructor and node.name not in RESULTS:
        yield signature(module, node.name, constructor)
    yield from docstring(node)
    listed = [
        f"- `{attribute}` (`{kind}`){text and ': '}{escape(' '.join(text.split()))}"
        for attribute, kind, text in attributes(module, node, constructor)
        if not attribute.startswith("_")
    ]
    if listed:
        yield "**Attributes:**\n\n" + "\n".join(listed)
    for member in members.values():
        if member.name.startswith("_") or HOOKS.fullmatch(member.name):
            continue
        if isinstance(member, ast.ClassDef) or (
            ast.get_docstring(member) and not is_property(member)
        ):
            yield from describe(module, f"{name}.{member.name}", member, level + 1)


def python_reference():
    for public, source in MODULES.items():
        yield f"## Python: `{public}`"
        prefix = "" if public == "shardmill" else f"{public.rpartition('.')[2]}."
        for name in parse(source).public_names():
            module, node = parse(source).find(name)
            yield from describe(module, prefix + name, node, 3)


def entries_of(section):
    """The commands, arguments or flags in a section of clap's help, each with its text."""
    for entry in re.split(r"\n(?= {2,6}\S)", "\n" + section)[1:]:
        # clap leaves out the full stop after a flag's first paragraph.
        entry = re.sub(r"(?<=[\w\")`])\n\s*\n(?=\s+(?!\[|Possible values)\S)", ".\n", entry)
        name, *lines = re.split(r"\s{2,}(?!\s)", re.sub(r"(- \S+:) +", r"\1 ", entry.strip()))
        choices = [f"\n  {line}" for line in lines if line.startswith("- ")]
        text = [line for line in lines if not line.startswith(("- ", "Possible values:"))]
        yield name, escape(" ".join(text) + "".join(choices))


def command_reference(words=()):
    """The paragraphs on a command, and then on its subcommands."""
    command = [sys.executable, "-m", "shardmill", *words, "--help"]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    about, *parts = re.split(r"^([A-Z][\w ,-]*):(?=\n|(?<=Usage:) )", shown, flags=re.MULTILINE)
    yield f"### `{' '.join(['shardmill', *words])}`"
    yield escape(about.strip())

    subcommands = []
    for title, section in zip(parts[::2], parts[1::2], strict=True):
        if title in ("Usage", "Examples"):
            yield f"```text\n{title}:{section.rstrip()}\n```"
            continue
        omitted = ("help", *GLOBAL_FLAGS) if words else ("help",)
        entries = [(name, text) for name, text in entries_of(section) if name not in omitted]
        if entries:
            yield f"**{title}:**\n\n" + "\n".join(f"- `{name}`: {text}" for name, text in entries)
        if title == "Commands":
            subcommands = [name for name, _ in entries]
    for name in subcommands:
        yield from command_reference((*words, name))


def generate():
    body = "\n\n".join([*python_reference(), "## Commands", *command_reference()])
    contents = []
    for marks, title in re.findall(r"^(##|###) (.*)", body, re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        contents.append(f"\n- {title}:" if marks == "##" else f" [{title}](#{anchor})")
    return f"{INTRODUCTION}{''.join(contents)}\n\n{body}\n"


if __name__ == "__main__":
    PAGE.write_text(generate(), encoding="utf-8")
