"""Find in our source each name of an engine that we depend on."""

import ast
import re
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from contract.sources import Definition, Module, Sources, dotted, has_decorator
from echodraft.plugin.declarations import hooks_in

# The packages that work on an engine's objects, also in files that import nothing from it.
_ADAPTERS = {
    "sglang": ("echodraft.plugin.sglang", "echodraft.platforms.ascend"),
    "vllm": ("echodraft.plugin.vllm",),
}


class Use(Enum):
    """How we depend on a name. The values are as the report words them."""

    HOOK = "hooked by"
    OVERRIDE = "overridden by"
    SUBCLASS = "subclassed by"
    DECLARED = "declared in"
    IMPORT = "imported by"
    STRING = "named in"


class Assumption(NamedTuple):
    name: str  # the engine's
    use: Use
    place: str  # ours


class Override(NamedTuple):
    """A member of one of our classes that takes the place of one in an engine's class."""

    ours: Definition
    owner: Definition  # our class that defines it, which may be a mixin
    base: Definition  # the engine's class that we inherit it from

    @property
    def name(self) -> str:
        return f"{self.base.name}.{self.ours.name.rpartition('.')[2]}"


class Adapter:
    """Our code for one engine, read together with one release of that engine."""

    def __init__(self, engine: str, sources: Sources) -> None:
        self.engine, self.sources = engine, sources
        self.compat = sources.module(f"echodraft.plugin.{engine}.compat")
        packages = tuple(f"{package}." for package in _ADAPTERS[engine])
        uses_engine = re.compile(rf"(from |import |hook\(\s*\"){engine}\b")
        self.modules = [
            module
            for module in sources.modules("echodraft")
            if f"{module.name}.".startswith(packages) or uses_engine.search(module.text)
        ]

    def assumptions(self) -> Iterator[Assumption]:
        for module in self.modules:
            for name, node in self.imported(module):
                yield Assumption(name, Use.IMPORT, self.place(module, node))
            if module is not self.compat:
                for name, node in self._named_in_strings(module):
                    yield Assumption(name, Use.STRING, self.place(module, node))
        for target, code in self.hooks:
            yield Assumption(target, Use.HOOK, self.place_of(code))
        for cls in self.classes:
            for base in self.sources.bases(cls):
                if not base.is_ours:
                    yield Assumption(base.name, Use.SUBCLASS, self.place_of(cls))
        for each in self.overrides:
            yield Assumption(each.name, Use.OVERRIDE, self.place_of(each.ours))
        for name in self.declared:
            yield Assumption(name, Use.DECLARED, f"plugin/{self.engine}/compat.py")

    def is_engines(self, name: str) -> bool:
        return name.partition(".")[0] == self.engine

    def place(self, module: Module, node: ast.AST) -> str:
        path = module.path.relative_to(self.sources.packages["echodraft"])
        return f"{path}:{getattr(node, 'lineno', 1)}"

    def place_of(self, ours: Definition) -> str:
        assert ours.module
        name = ours.name.removeprefix(f"{ours.module.name}.")
        return f"{name} ({self.place(ours.module, ours.nodes[0])})"

    @cached_property
    def declared(self) -> list[str]:
        """The dotted names in `compat.NAMES`."""
        table = self.sources.find(f"echodraft.plugin.{self.engine}.compat.NAMES")
        if not (table and isinstance(node := table.nodes[0], ast.AnnAssign) and node.value):
            raise LookupError(f"plugin/{self.engine}/compat.py must define an annotated NAMES")
        owners = ast.literal_eval(node.value)
        return [f"{owner}.{name}" for owner, names in owners.items() for name in names]

    @cached_property
    def hooks(self) -> list[tuple[str, Definition]]:
        """Each target in the engine, with our code for it."""
        return [
            (each.target, Definition(each.code.replace(":", "."), module, tuple(nodes)))
            for module in self.modules
            if "hook(" in module.text
            for each in hooks_in(module.path)
            if self.is_engines(each.target)
            for nodes in [module.bindings[each.code.partition(":")[2]]]
        ]

    @cached_property
    def classes(self) -> list[Definition]:
        """Our classes, with those that a function defines."""
        return [
            Definition(f"{module.name}.{node.name}", module, (node,))
            for module in self.modules
            for node in module.nodes
            if isinstance(node, ast.ClassDef)
        ]

    @cached_property
    def overrides(self) -> list[Override]:
        return list(dict.fromkeys(each for cls in self.classes for each in self._overrides(cls)))

    def _overrides(self, cls: Definition) -> Iterator[Override]:
        order = self.sources.mro(cls)
        ours = [each for each in order if each.is_ours]
        named = [base for each in ours for base in self.sources.bases(each)]
        bases = [each for each in order if each in named and not each.is_ours]
        for owner in ours:
            later = [base for base in bases if order.index(base) > order.index(owner)]
            for name, member in owner.body.items():
                if base := next((each for each in later if self._inherits(each, name)), None):
                    yield Override(member, owner, base)
                elif owner == cls and later and self._has_lost_its_base(member, order[1:]):
                    yield Override(member, owner, later[0])

    def _inherits(self, cls: Definition, name: str) -> bool:
        return any(name in each.body for each in self.sources.mro(cls))

    def _has_lost_its_base(self, method: Definition, ancestors: list[Definition]) -> bool:
        function = method.function
        if not (function and has_decorator(function, "override")) or function.name[:2] == "__":
            return False
        return not any(function.name in each.body for each in ancestors)

    def imported(self, module: Module) -> Iterator[tuple[str, ast.AST]]:
        """Each import from the engine, and each attribute of a module or class so imported."""
        for _, target, alias in module.imports(module.nodes):
            if self.is_engines(target):
                yield (alias.name if target == self.engine else target), alias
        for node in module.nodes:
            if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
                first, dot, rest = (dotted(node.value) or "").partition(".")
                owner = f"{module.aliases.get(first, '')}{dot}{rest}"
                found = self.sources.find(owner) if self.is_engines(owner) else None
                if found and (found.is_module or found.cls):
                    yield f"{owner}.{node.attr}", node

    def _named_in_strings(self, module: Module) -> Iterator[tuple[str, ast.AST]]:
        """The classes that tables list by name, and whatever else a dotted string leads to."""
        for text, node in strings(module):
            name = text.replace(":", ".")
            is_class = re.fullmatch(rf"{self.engine}(\.\w+)+\.[A-Z]\w*[a-z]\w*", name)
            # These may as well be the name of a logger, or of a class of another package.
            may_be = re.fullmatch(rf"{self.engine}(\.\w+)+|[A-Z]\w*[a-z][A-Z]\w+", name)
            if is_class or (may_be and self.sources.find(name)):
                yield name, node


def strings(module: Module) -> Iterator[tuple[str, ast.AST]]:
    """The module's strings, with its constants filled in, except those of hooks and patches."""
    pending: list[ast.AST] = [module.tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant | ast.JoinedStr):
            if text := _text(node, module):
                yield text, node
        elif not (isinstance(node, ast.Call) and dotted(node.func) in ("hook", "Patch")):
            pending.extend(ast.iter_child_nodes(node))


def _text(node: ast.AST, module: Module) -> str | None:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(values):
            parts = [_text(each, module) for each in values]
            return None if None in parts else "".join(filter(None, parts))
        case ast.FormattedValue(ast.Name(name)):
            if isinstance(constant := module.bindings.get(name, [None])[0], ast.Assign):
                return _text(constant.value, module)
    return None
