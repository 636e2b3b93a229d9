"""The rules that an adapter's source must keep, so that the contract sees all that it assumes."""

import ast
import re
from collections.abc import Collection, Iterator

from contract.assumptions import Adapter, strings
from contract.calls import Call, calls_of
from contract.sources import Definition, Function, Module, dotted, has_decorator

_NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# As in mypy, since a constructor need not fit that of its base.
_NEED_NO_MARK = {"__init__", "__new__", "__init_subclass__", "__post_init__"}


def undeclared_names(adapter: Adapter) -> Iterator[str]:
    """The engine's private names that we use, though no hook, override or `NAMES` has them."""
    known = [*adapter.declared, *(target for target, _ in adapter.hooks)]
    known += (each.name for each in adapter.overrides)
    accounted = {_last(name) for name in known}
    for module in (each for each in adapter.modules if each is not adapter.compat):
        for name, node in _private_uses(adapter, module):
            if name not in accounted and adapter.sources.engine_mentions(name):
                accounted.add(name)
                yield f"{adapter.place(module, node)} uses {name}, which compat.NAMES lacks"


def unused_names(adapter: Adapter) -> Iterator[str]:
    used: set[str] = set()
    for module in adapter.modules:
        if module is not adapter.compat:
            used.update(part for text, _ in strings(module) for part in text.split("."))
            for node in module.nodes:
                used.update(getattr(node, field, "") for field in ("attr", "name", "id", "arg"))
    used.update(_last(target) for target, _ in adapter.hooks)
    for name in adapter.declared:
        if _is_private(_last(name)) and _last(name) not in used:
            yield f"compat.NAMES declares {name}, which we no longer use"


def unmarked_overrides(adapter: Adapter, optional: Collection[str]) -> Iterator[str]:
    """Start-up refuses an `@override` whose class has no such method to override.

    So a mixin's methods cannot have the mark, nor can those in `optional`, which a release lacks.
    """
    for each in adapter.overrides:
        function = each.ours.function
        if not function or function.name in _NEED_NO_MARK or each.name in optional:
            continue
        ancestors = adapter.sources.mro(each.owner)[1:]
        if each.base in ancestors and not has_decorator(function, "override"):
            yield f"{adapter.place_of(each.ours)} overrides {each.name}, and lacks @override"


def misfit_hooks(adapter: Adapter) -> Iterator[str]:
    for name, code in adapter.hooks:
        target = adapter.sources.find(name)
        if target and target.function and code.function:
            calls = calls_of(adapter.sources, target.function)
            for cause in _misfits(code.function, target.function, calls):
                yield f"{adapter.place_of(code)} does not fit {name}: {cause}"


def _misfits(hook: Function, target: Function, calls: list[Call]) -> Iterator[str]:
    """A hook's first parameter is the original. The rest must take what the engine passes.

    A hook may rename a parameter that is passed by position, and move one that never is.
    """
    ours, theirs = hook.args, target.args
    positional, offered = _positional(ours)[1:], _positional(theirs)
    named = positional + [each.arg for each in ours.kwonlyargs]
    their_keywords = [each.arg for each in theirs.kwonlyargs]
    by_keyword = {keyword for call in calls for keyword in call.keywords}
    by_position = max((call.positional for call in calls), default=0)
    by_position += offered[:1] in (["self"], ["cls"])
    for index, name in enumerate(offered):
        if name in by_keyword and index >= by_position:
            their_keywords.append(name)
        elif index >= len(positional):
            their_keywords += [name] * (name in by_keyword)
            if not ours.vararg:
                yield f"it does not take {name}"
        elif positional[index] != name and (name in by_keyword or positional[index] in offered):
            yield f"it takes {positional[index]} where the target takes {name}"
    for name in their_keywords:
        if not ours.kwarg and name not in named:
            yield f"it does not take {name} by keyword"
    if not (theirs.vararg or theirs.kwarg):
        needed = positional[len(offered) : len(positional) - len(ours.defaults)]
        defaults = zip(ours.kwonlyargs, ours.kw_defaults, strict=True)
        needed += (each.arg for each, default in defaults if default is None)
        for name in needed:
            if name not in their_keywords:
                yield f"it needs {name}, which the engine does not pass"


def _positional(arguments: ast.arguments) -> list[str]:
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args)]


def _private_uses(adapter: Adapter, module: Module) -> Iterator[tuple[str, ast.AST]]:
    """The private names in a module that are not plainly ours or another library's."""
    classes = [each for each in adapter.classes if each.module is module]
    ours = {name for cls in classes for name in (*cls.body, *cls.attributes)} | {*module.bindings}
    owners = {node: cls for cls in classes for node in ast.walk(cls.nodes[0])}
    for name, node in adapter.imported(module):
        if _is_private(_last(name)):
            yield _last(name), node
    for text, node in strings(module):
        if re.fullmatch(r"[\w.]+", text):
            names = (part for part in text.split(".") if _is_private(part) and part not in ours)
            yield from ((name, node) for name in names)
    for node in module.nodes:
        if not isinstance(node, ast.Attribute) or not _is_private(node.attr):
            continue
        if node in owners and ast.unparse(node.value) in ("self", "cls", "super()"):
            is_foreign = _is_inherited(adapter, owners[node], node.attr)
        else:
            root = (dotted(node) or "").partition(".")[0]
            is_library = root in module.aliases and not adapter.is_engines(module.aliases[root])
            is_foreign = not is_library and node.attr not in ours | _NAMED_TUPLE
        if is_foreign:
            yield node.attr, node


def _is_inherited(adapter: Adapter, cls: Definition, name: str) -> bool:
    """Whether `self.name` is an engine's, in `cls` or in any class that `cls` is mixed into."""
    orders = map(adapter.sources.mro, adapter.classes)
    relatives = {each for order in orders if cls in order for each in order}
    owners = [each for each in relatives if name in each.body or name in each.attributes]
    return any(not each.is_ours for each in owners) or not (owners or name in _NAMED_TUPLE)


def _is_private(name: str) -> bool:
    return bool(re.fullmatch(r"_[^\W_]\w*", name))


def _last(name: str) -> str:
    return name.rpartition(".")[2]
