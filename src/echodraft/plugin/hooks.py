"""Hooks into an engine, declared as data and checked once they are applied."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from echodraft.plugin.patches import Patch


class StartupError(RuntimeError):
    """A feature that the user asked for cannot work. The message gives the cause and a way out."""


@dataclass(frozen=True, kw_only=True)
class Hook:
    """One place where a plugin changes its engine.

    Attributes:
        target: The dotted name of the engine's function, method or class.
        replacement: Ours, as "module:name": a class, or a function that is called with the
            original and then the original's arguments.
        reason: Why the engine's extension points do not suffice.
        flag: The flag that turns off the feature which needs the hook.
        retired_by: The change to the engine that would make the hook needless.
        patch: The patch of ours that makes that change. An engine that has it is left alone.
        adds: Whether the target is a method that the engine's class lacks.
        check_only: Whether `replacement` makes the change itself, as a subclass's override does.
            That would go unnoticed if the engine renamed the target, so it is checked to exist.
    """

    target: str
    replacement: str
    reason: str
    flag: str
    retired_by: str
    patch: Patch | None = None
    adds: bool = False
    check_only: bool = False

    def failure(self, cause: str) -> StartupError:
        OUTCOMES[self] = "failed"
        return StartupError(
            f"echodraft cannot hook {self.target}: {cause}. The hook is needed because "
            f"{self.reason}. Set {self.flag}=0 to run without it."
        )


# For `doctor`: what became of each hook that this process asked for, and the checks that tell.
OUTCOMES: dict[Hook, str] = {}
CHECKS: list[Callable[[], None]] = []


def resolve(dotted_name: str) -> Any:
    """What a target's name is bound to now, without a descriptor's binding."""
    owner_name, _, name = dotted_name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name)


def _add_placeholder(dotted_name: str) -> None:
    owner_name, _, name = dotted_name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    if not hasattr(owner, name):
        setattr(owner, name, lambda *_, **__: NotImplemented)


def install(hooks: Iterable[Hook], apply: Callable[[str, Any], None]) -> Callable[[], None]:
    """Hand each hook's target and replacement to `apply`.

    Engines may apply hooks later and only log a failure, so this returns a check to call by
    then. Both raise `StartupError`.
    """
    originals = {}
    for hook in hooks:
        try:
            if hook.patch and hook.patch.is_applied():
                OUTCOMES[hook] = "retired"
                continue
            if hook.adds:
                _add_placeholder(hook.target)
            original, replacement = resolve(hook.target), pkgutil.resolve_name(hook.replacement)
            if hook.check_only:
                OUTCOMES[hook] = "active"
                continue
            originals[hook] = original
            apply(hook.target, replacement)
        except Exception as error:
            raise hook.failure(f"{type(error).__name__}: {error}") from error

    def check() -> None:
        for hook, original in originals.items():
            if resolve(hook.target) is original:
                raise hook.failure("the engine did not apply it")
            OUTCOMES[hook] = "active"

    CHECKS.append(check)
    return check
