"""Tell whether compiled code or a pickle was made by the source that is running now."""

import ast
import hashlib
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def source_digest(module: str) -> str:
    """A hash of one of our modules and of all of ours that it imports, however indirectly."""
    seen, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += _read(name)[1]
    return hashlib.sha256(b"".join(_read(name)[0] for name in sorted(seen))).hexdigest()


@cache
def _read(name: str) -> tuple[bytes, list[str]]:
    """A module's source, and the names that it imports. Any other name has neither."""
    package, *parts = name.split(".")
    base = _PACKAGE.joinpath(*parts)
    paths = [path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()]
    if package != _PACKAGE.name or not paths:
        return b"", []
    source, imports = paths[0].read_bytes(), []
    anchor = ".".join(paths[0].parent.relative_to(_PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), anchor)
            imports += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return source, imports
