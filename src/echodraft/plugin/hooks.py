"""Change an engine where it has no extension point, and check that each change took.

A hook is declared by a decorator on the code that it runs. Each adapter's `processes.py` lists the
modules whose hooks each process needs, so that a process imports only those.
"""

import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from echodraft.flags import Flags, by_name

_Code = TypeVar("_Code", bound=Callable[..., Any])


class StartupError(RuntimeError):
    """A feature that the user asked for cannot work. The message gives the cause and a way out."""


class Patch(NamedTuple):
    """A pull request in `patches/`, known by a name that it adds, or by text that it adds.

    Missing text proves nothing, since an engine may have reworded a fault without mending it.
    """

    name: str  # its folder
    marker: str  # that name as "module:name", or the module that has the text
    adds: str = ""

    def is_applied(self) -> bool:
        try:
            found = pkgutil.resolve_name(self.marker)
        except (AttributeError, ImportError):
            return False
        return not self.adds or self.adds in inspect.getsource(found)


class Hook(NamedTuple):
    """One function, method or class of an engine that we wrap or replace. See `hook`."""

    target: str
    code: str  # ours, as "module:name"
    reason: str
    flag: str
    retired_by: str
    patch: Patch | None

    def failure(self, cause: str) -> StartupError:
        OUTCOMES[self] = "failed"
        return StartupError(
            f"echodraft cannot hook {self.target}: {cause}. {self.reason} "
            f"Set {self.flag}=0 to run without the hook."
        )


_DECLARED: defaultdict[str, dict[Hook, Any]] = defaultdict(dict)  # by module, with their code
# For `doctor`: what became of each hook that this process asked for, and the checks that tell.
OUTCOMES: dict[Hook, str] = {}
CHECKS: list[Callable[[], None]] = []


def hook(
    *targets: str, flag: str = "ECHODRAFT", retired_by: str, patch: Patch | None = None
) -> Callable[[_Code], _Code]:
    """Declare a function that runs around each of `targets`, or a class that replaces it.

    The function gets the original, and then the original's arguments. The first paragraph of its
    docstring says why the engine's extension points do not suffice. `declarations` reads the
    arguments from the source, so they must be literals, and `patch` a constant of the same module.

    Args:
        targets: Dotted names.
        flag: The hook is applied only if this flag is on.
        retired_by: The change to the engine that would make the hook needless.
        patch: The patch of ours that makes that change. An engine that has it is left alone.
    """

    def declare(code: _Code) -> _Code:
        name, reason = f"{code.__module__}:{code.__name__}", first_paragraph(code.__doc__)
        for target in targets:
            _DECLARED[code.__module__][Hook(target, name, reason, flag, retired_by, patch)] = code
        return code

    return declare


def first_paragraph(docstring: str | None) -> str:
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def resolve(dotted_name: str) -> Any:
    """What a target's name is bound to now, without a descriptor's binding."""
    owner_name, _, name = dotted_name.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    return vars(owner)[name] if name in vars(owner) else getattr(owner, name)


def install(
    modules: Iterable[str], flags: Flags, apply: Callable[[str, Any], None]
) -> Callable[[], None]:
    """Import `modules`, and hand `apply` the target and the code of each hook that is switched on.

    A hook is applied once in a process. An engine may apply it later and only log a failure, so
    this returns a check to call by then. Both raise `StartupError`.
    """
    originals, switches = {}, by_name(flags)
    for module in modules:
        _check_overrides(_load(module))
        for each, code in _DECLARED[module].items():
            if not switches[each.flag] or OUTCOMES.get(each, "failed") != "failed":
                continue
            if each.patch and each.patch.is_applied():
                OUTCOMES[each] = "retired"
                continue
            try:
                originals[each] = resolve(each.target)
                apply(each.target, code)
            except Exception as error:
                raise each.failure(f"{type(error).__name__}: {error}") from error
            OUTCOMES[each] = "not reached"

    def check() -> None:
        for each, original in originals.items():
            if resolve(each.target) is original:
                raise each.failure("the engine did not apply it")
            OUTCOMES[each] = "active"

    CHECKS.append(check)
    return check


def _load(module: str) -> ModuleType:
    try:
        return import_module(module)
    except (AttributeError, ImportError) as error:
        raise _does_not_fit(f"{module} cannot be loaded ({error})") from error


def _check_overrides(module: ModuleType) -> None:
    """An engine that has renamed a method would no longer call ours, and nothing else would say."""
    classes = (value for value in vars(module).values() if isinstance(value, type))
    for cls in (each for each in classes if each.__module__ == module.__name__):
        for name, member in vars(cls).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            is_override = inspect.isfunction(function) and hasattr(function, "__override__")
            if is_override and not any(hasattr(base, name) for base in cls.__mro__[1:]):
                raise _does_not_fit(f"the method that {cls.__name__}.{name} overrides is gone")


def _does_not_fit(cause: str) -> StartupError:
    return StartupError(
        f"echodraft does not fit this release of the engine: {cause}. Install a supported release, "
        "or set ECHODRAFT=0 to run the stock engine."
    )
