"""The two ways in which the plugin changes vLLM: hooks on functions, and subclasses for objects.

A hook stays in its process, which may go on to start an engine that does not use echodraft. So a
hook asks whether the engine is ours, or else is right for any. A subclass changes one object.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from echodraft.flags import Flags
from echodraft.plugin import hooks

_Ours = TypeVar("_Ours")


def install(modules: Iterable[str], flags: Flags) -> None:
    """Apply the hooks of a tuple in `processes`, or raise `StartupError`."""
    check = hooks.install(modules, flags, _wrap)
    check()


def _wrap(target: str, code: Callable[..., Any]) -> None:
    owner, _, name = target.rpartition(".")
    original = hooks.resolve(target)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return code(original, *args, **kwargs)

    setattr(pkgutil.resolve_name(owner), name, wrapper)


def extend(instance: object, ours: type[_Ours], outermost: bool = False) -> _Ours:
    """Make an object that vLLM has built an instance of our subclass too.

    A platform or a user may have built it from a subclass of their own, such as a `scheduler_cls`.
    Theirs then acts as if it derived from ours, or, with `outermost`, ours as if from theirs.
    """
    if not isinstance(instance, ours.__bases__[0]):
        raise hooks.StartupError(
            f"echodraft needs a {ours.__bases__[0].__name__}, and vLLM was given a "
            f"{type(instance).__name__}. Set ECHODRAFT=0 to run the stock engine."
        )
    if not isinstance(instance, ours):
        classes: tuple[type, type] = type(instance), ours
        instance.__class__ = _combine(*classes, outermost)
    return cast(_Ours, instance)


@functools.cache
def _combine(theirs: type, ours: type, outermost: bool) -> type:
    if issubclass(ours, theirs):
        return ours
    return type(theirs.__name__, (ours, theirs) if outermost else (theirs, ours), {})
