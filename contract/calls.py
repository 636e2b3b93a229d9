"""Find the engine's own calls of a function that we hook or override.

A release can start to pass an argument that the function always had, which neither its signature
nor its body shows. Calls are matched by name and keywords, since we do not infer types.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from contract.sources import Function, Sources

_DEFINITION = re.compile(r"\n(?:    )?(?:async )?def (\w+)")  # a function or a method
_BRACKET = re.compile(r"[()]")


class Call(NamedTuple):
    caller: str  # as "module:function", if the call has keywords
    positional: float  # how many arguments it passes by position, or infinity with `*args`
    keywords: frozenset[str]


@cache
def calls_of(sources: Sources, function: Function) -> list[Call]:
    if function.name.startswith("__"):
        return []
    arguments = function.args
    parameters = {each.arg for each in (*arguments.args, *arguments.kwonlyargs)}
    return [
        call
        for call in _calls_named(sources, function.name)
        if call.keywords <= parameters or (arguments.kwarg and call.keywords & parameters)
    ]


def _calls_named(sources: Sources, name: str) -> Iterator[Call]:
    opening = re.compile(rf"{name}\((?<!\w{name}\()(?<!def {name}\()")
    for module in sources.engine_modules:
        text = module.text
        for match in opening.finditer(text) if f"{name}(" in text else ():
            if call := _parse_call(text, match.start()):
                keywords = frozenset(each.arg for each in call.keywords if each.arg)
                around = _DEFINITION.findall(text, 0, match.start())[-1:] if keywords else []
                is_starred = any(isinstance(each, ast.Starred) for each in call.args)
                count = float("inf") if is_starred else len(call.args)
                yield Call(":".join([module.name, *around]), count, keywords)


def _parse_call(text: str, start: int) -> ast.Call | None:
    """The call that begins at `start`. To parse whole files would take most of a minute."""
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            try:
                call = ast.parse(text[start : bracket.end()], mode="eval").body
            except SyntaxError:  # as for a call in a comment
                return None
            return call if isinstance(call, ast.Call) else None
    return None
