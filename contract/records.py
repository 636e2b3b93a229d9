"""What a release has under each name that we depend on, in a form that can be saved."""

import ast
import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TypedDict

from contract.assumptions import Use
from contract.calls import calls_of
from contract.sources import LOCAL, Definition, Function, Sources, dotted

# With these, we depend on what the engine's code does, and not only on how it is called.
_DEPEND_ON_BODY = {Use.HOOK, Use.OVERRIDE, Use.DECLARED}


class Entry(TypedDict, total=False):
    signature: str
    body: str  # a hash
    calls: dict[str, str]  # the keywords that each of the engine's callers passes
    methods: list[str]  # of a class that we subclass, with those that it inherits


def describe(sources: Sources, name: str, uses: Collection[Use]) -> Entry | None:
    """The record's entry for a name, or `None` if the release lacks it."""
    found = sources.find(name)
    if found is None or (LOCAL in found.name and Use.IMPORT in uses):
        return None
    entry = Entry(signature=_signature(sources, found, in_full=set(uses) != {Use.STRING}))
    if _DEPEND_ON_BODY.intersection(uses):
        entry["body"] = hashlib.sha256(repr(_essence(found.nodes)).encode()).hexdigest()[:16]
    runs_ours = Use.HOOK in uses or Use.OVERRIDE in uses
    if found.function and runs_ours and (calls := _callers(sources, found.function)):
        entry["calls"] = calls
    if Use.SUBCLASS in uses:
        members = (member for each in sources.mro(found) for member in each.body.items())
        entry["methods"] = sorted({name for name, member in members if member.function})
    return entry


def save(record: dict[str, Entry | None], path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def stale_entries(record: dict[str, Entry | None], path: Path) -> Iterator[str]:
    """How a saved record differs from what our source and the release give now."""
    advice = "Run `make contract SAVE=1`, and review the difference."
    if not path.exists():
        yield f"{path.name} is missing. {advice}"
        return
    saved = json.loads(path.read_text())
    names = sorted({*saved, *record})
    if stale := [name for name in names if saved.get(name, {}) != record.get(name, {})]:
        yield "\n    ".join([f"{path.name} is out of date for these names. {advice}", *stale])


def _callers(sources: Sources, function: Function) -> dict[str, str]:
    keywords: defaultdict[str, set[str]] = defaultdict(set)
    for call in calls_of(sources, function):
        keywords[call.caller] |= call.keywords
    return {caller: ", ".join(sorted(names)) for caller, names in keywords.items() if names}


def _signature(sources: Sources, found: Definition, in_full: bool) -> str:
    if found.module is None:
        return f"import of {found.name}"
    if found.function:
        return _function_signature(found.function)
    if found.cls:
        order = sources.mro(found)
        bases = ", ".join(each.name.rpartition(".")[2] for each in order[1:])
        return f"class({bases}){_constructor(order) if in_full else ''}"
    hints = (ast.unparse(n.annotation) for n in found.nodes if isinstance(n, ast.AnnAssign))
    return "module" if found.is_module else f"variable: {next(hints, 'untyped')}"


def _function_signature(function: Function) -> str:
    names = (dotted(getattr(each, "func", each)) for each in function.decorator_list)
    decorators = "".join(f"@{name} " for name in names)
    keyword = "async def" if isinstance(function, ast.AsyncFunctionDef) else "def"
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"{decorators}{keyword}({ast.unparse(function.args)}){returns}"


def _constructor(order: list[Definition]) -> str:
    """The parameters of `__init__`, or else the names of the fields, as a dataclass has them."""
    for each in order:
        if (method := each.body.get("__init__")) and method.function:
            return f" with __init__({ast.unparse(method.function.args)})"
    members = (member for each in reversed(order) for member in each.body.items())
    fields = dict.fromkeys(name for name, each in members if not (each.function or each.cls))
    return f" with fields({', '.join(fields)})" if fields else ""


def _essence(node: object) -> object:
    """A syntax tree without its docstrings, as plain values.

    Empty fields and strings are left out, since versions of Python differ in which they have.
    """
    if isinstance(node, list | tuple):
        return [_essence(each) for each in node if not _is_docstring(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return "f", [each for each in map(_essence, node.values) if each != "''"]
    if isinstance(node, ast.AST):
        fields = ((name, _essence(value)) for name, value in sorted(ast.iter_fields(node)))
        return type(node).__name__, [each for each in fields if each[1] not in (None, [])]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
