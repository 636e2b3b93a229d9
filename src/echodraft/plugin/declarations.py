"""Read an adapter's hooks from its source, for `doctor` and the contract. No engine is imported."""

import ast
from collections.abc import Iterator
from pathlib import Path

from echodraft.plugin.hooks import Hook, Patch, first_paragraph

_PACKAGE = Path(__file__).parents[1]


def declared_hooks(engine: str) -> list[Hook]:
    """Every hook that a server of `engine` may apply, on any device and with any flags."""
    hooks = (each for path in _sources(engine) for each in hooks_in(path))
    return [each for each in hooks if each.target.startswith((f"{engine}.", "triton."))]


def declared_patches(engine: str) -> list[Patch]:
    """Every patch that the adapter looks for."""
    bodies = (ast.parse(path.read_bytes()).body for path in _sources(engine))
    patches = (each for body in bodies for each in _patches_in(body).values())
    return [each for each in patches if each.name.startswith(f"{engine}/")]


def hooks_in(path: Path) -> Iterator[Hook]:
    parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
    module, body = ".".join(parts).removesuffix(".__init__"), ast.parse(path.read_bytes()).body
    patches = _patches_in(body)
    for node in body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        code, reason = f"{module}:{node.name}", first_paragraph(ast.get_docstring(node))
        for call in filter(None, (_call_of("hook", each) for each in node.decorator_list)):
            options = _literals(call)
            flag, retired_by = options.get("flag", "ECHODRAFT"), options["retired_by"]
            named = (ast.unparse(each.value) for each in call.keywords if each.arg == "patch")
            patch = next((patches[name] for name in named), None)
            for target in call.args:
                yield Hook(ast.literal_eval(target), code, reason, flag, retired_by, patch)


def _sources(engine: str) -> list[Path]:
    adapter = (_PACKAGE / "plugin" / engine).rglob("*.py")
    return sorted([*adapter, *_PACKAGE.glob("platforms/*/*.py")])


def _patches_in(body: list[ast.stmt]) -> dict[str, Patch]:
    return {
        ast.unparse(node.targets[0]): Patch(*map(ast.literal_eval, call.args), **_literals(call))
        for node in body
        if isinstance(node, ast.Assign) and (call := _call_of("Patch", node.value))
    }


def _call_of(name: str, node: ast.expr) -> ast.Call | None:
    return node if isinstance(node, ast.Call) and ast.unparse(node.func) == name else None


def _literals(call: ast.Call) -> dict[str, str]:
    keywords = (each for each in call.keywords if each.arg != "patch")
    return {str(each.arg): ast.literal_eval(each.value) for each in keywords}
