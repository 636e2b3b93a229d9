"""Find the engine's own calls of a function that we hook or override.

A release can start to pass an argument that the function always had, which neither its signature
nor its body shows. Calls are matched by name and keywords, since we do not infer types.
"""

import ast
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache

from contract.sources import Function, Sources

_DEFINITION = re.compile(r"\n(?:    )?(?:async )?def (\w+)")  # a function or a method


@cache
def keywords_by_caller(sources: Sources, function: Function) -> dict[str, list[str]]:
    """The arguments that each function of the engine passes by keyword to `function`."""
    if function.name.startswith("__"):
        return {}
    arguments, opening = function.args, f"{function.name}("
    parameters = {each.arg for each in (*arguments.args, *arguments.kwonlyargs)}
    found: defaultdict[str, set[str]] = defaultdict(set)
    for module in (each for each in sources.engine_modules if opening in each.text):
        for match in re.finditer(re.escape(opening), module.text):
            before = module.text[: match.start()]
            if re.search(r"(\w|def )$", before[-4:]):
                continue
            keywords = _keywords(module.text[match.start() :])
            if keywords & parameters and (arguments.kwarg or keywords <= parameters):
                caller = [module.name, *_DEFINITION.findall(before)[-1:]]
                found[":".join(caller)] |= keywords
    return {caller: sorted(found[caller]) for caller in sorted(found)}


def _keywords(text: str) -> set[str]:
    """The keywords of the call that `text` starts with. To parse whole files would be slow."""
    depth = 0
    for bracket in re.finditer(r"[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if depth == 0:
            with suppress(SyntaxError):  # as for a call in a comment
                call = ast.parse(text[: bracket.end()], mode="eval").body
                return {each.arg for each in getattr(call, "keywords", ()) if each.arg}
            break
    return set()
