"""Resolve dotted names in Python source, through re-exports and inheritance.

Only the modules that a name leads through are parsed, which is a small part of an engine.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
LOCAL = "<locals>"  # in the name of a class that a function defines


@dataclass(eq=False)
class Module:
    name: str
    path: Path  # a folder, for a namespace package

    @cached_property
    def text(self) -> str:
        return self.path.read_text(encoding="utf-8") if self.path.is_file() else ""

    @cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text, self.path)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    @cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        return _bindings(_statements(self.tree.body))

    def imports(self, nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str, ast.alias]]:
        """The name that each import among `nodes` binds, and the dotted name that it stands for."""
        package = self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]
        for node in nodes:
            if isinstance(node, ast.Import):
                for each in node.names:
                    top = each.name.partition(".")[0]
                    yield each.asname or top, each.name if each.asname else top, each
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                for each in node.names:
                    yield each.asname or each.name, f"{source}.{each.name}", each

    @cached_property
    def exports(self) -> list[tuple[str, str]]:
        """The imports at the top level, which other modules can import in turn."""
        return [each[:2] for each in self.imports(_statements(self.tree.body))]

    @cached_property
    def aliases(self) -> dict[str, str]:
        """What each imported name stands for. Our modules also import inside functions."""
        if not self.name.startswith("echodraft."):
            return dict(self.exports)
        return {name: target for name, target, _ in self.imports(self.nodes)}


@dataclass(frozen=True)
class Definition:
    """A module, class, function or variable, under the name of the place that defines it.

    Attributes:
        nodes: Each statement that binds the name, such as a property's getter and setter.
        module: `None` for what belongs to a package whose source we do not read.
    """

    name: str
    module: Module | None
    nodes: tuple[ast.stmt, ...] = ()

    @property
    def is_module(self) -> bool:
        return self.module is not None and not self.nodes

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("echodraft.")

    @property
    def cls(self) -> ast.ClassDef | None:
        return next((node for node in self.nodes if isinstance(node, ast.ClassDef)), None)

    @property
    def function(self) -> Function | None:
        functions = (node for node in self.nodes if isinstance(node, Function))
        return next((each for each in functions if not has_decorator(each, "overload")), None)

    @cached_property
    def body(self) -> dict[str, "Definition"]:
        """What the body of a class binds."""
        return self._members(_statements(self.cls.body) if self.cls else ())

    @cached_property
    def attributes(self) -> dict[str, "Definition"]:
        """What the methods of a class assign to `self`."""
        nodes = ast.walk(self.cls) if self.cls else ()
        return self._members((node for node in nodes if isinstance(node, ast.stmt)), "self.")

    def _members(self, nodes: Iterable[ast.stmt], prefix: str = "") -> dict[str, "Definition"]:
        return {
            name: Definition(f"{self.name}.{name}", self.module, tuple(statements))
            for name, statements in _bindings(nodes, prefix).items()
        }


class Sources:
    """The source of some packages, given as each one's folder."""

    def __init__(self, *packages: Path) -> None:
        self.packages = {folder.name: folder for folder in packages}
        self._modules: dict[str, Module | None] = {}
        self._found: dict[str, Definition | None] = {}
        self._orders: dict[Definition, list[Definition]] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            top, *rest = name.split(".")
            stem = self.packages[top].joinpath(*rest)
            paths = stem / "__init__.py", stem.with_suffix(".py"), stem
            self._modules[name] = next((Module(name, p) for p in paths if p.exists()), None)
        return self._modules[name]

    def modules(self, package: str) -> Iterator[Module]:
        folder = self.packages[package]
        for path in sorted(folder.rglob("*.py")):
            parts = path.relative_to(folder.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            module = self._modules[name] = self._modules.get(name) or Module(name, path)
            yield module

    def find(self, name: str) -> Definition | None:
        """What a dotted name leads to. A name with no dot may be that of a class in any module."""
        if name not in self._found:
            self._found[name] = None  # ends a circle of imports
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> Definition | None:
        owner_name, _, last = name.rpartition(".")
        if name.partition(".")[0] not in self.packages:
            if owner_name:
                return Definition(name, None)
            return self.find(self._classes[name]) if name in self._classes else None
        if module := self.module(name):
            return Definition(name, module)
        owner = self.find(owner_name)
        if owner is None or owner.module is None:
            return owner and Definition(f"{owner.name}.{last}", None)
        if owner.is_module:
            return self._global(owner.module, last) or _local_class(owner.module, last)
        return self.member(owner, last) or self._set_from_outside(owner, last)

    def _set_from_outside(self, cls: Definition, name: str) -> Definition | None:
        """An attribute that other code gives an instance, as in `server_args.name = ...`."""
        instance = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.name.rpartition(".")[2]).lower()
        for module in self.engine_modules if cls.cls else ():
            if f"{instance}.{name} = " in module.text:
                statements = (each for each in module.nodes if isinstance(each, ast.stmt))
                if nodes := _bindings(statements, f"{instance}.").get(name):
                    return Definition(f"{cls.name}.{name}", module, tuple(nodes))
        return None

    def _global(self, module: Module, name: str) -> Definition | None:
        nodes = module.bindings.get(name, [])
        if not any(isinstance(node, Function | ast.ClassDef) for node in nodes):
            # An import counts before an assignment, which is mostly the fallback for that import.
            for alias, target in module.exports:
                if alias == name:
                    return self._imported(target)
                is_readable = alias == "*" and target.partition(".")[0] in self.packages
                if is_readable and (found := self.find(target.replace("*", name))):
                    return found
            if len(nodes) == 1 and isinstance(nodes[0], ast.Assign):
                other = self.evaluate(module, nodes[0].value)
                if other and other.cls:
                    return other
        return Definition(f"{module.name}.{name}", module, tuple(nodes)) if nodes else None

    def _imported(self, target: str) -> Definition | None:
        is_readable = target.partition(".")[0] in self.packages
        return self.find(target) if is_readable else Definition(target, None)

    def evaluate(self, module: Module, node: ast.expr) -> Definition | None:
        """What an expression such as `name`, `module.name` or `name[T]` means in `module`."""
        if isinstance(node, ast.Subscript):
            return self.evaluate(module, node.value)
        first, dot, rest = (dotted(node) or "").partition(".")
        if first in module.bindings:
            return self.find(f"{module.name}.{first}{dot}{rest}")
        if first in module.aliases:
            return self._imported(f"{module.aliases[first]}{dot}{rest}")
        return None

    def member(self, cls: Definition, name: str) -> Definition | None:
        order = self.mro(cls)
        return next((each.body[name] for each in order if name in each.body), None) or next(
            (each.attributes[name] for each in order if name in each.attributes), None
        )

    def bases(self, cls: Definition) -> list[Definition]:
        """The base classes whose source we have."""
        if not (cls.cls and cls.module):
            return []
        found = (self.evaluate(cls.module, base) for base in cls.cls.bases)
        return [each for each in found if each and each.cls and each != cls]

    def mro(self, cls: Definition) -> list[Definition]:
        """The class and its ancestors, each before all of its own bases."""
        if cls not in self._orders:
            walk = [cls, *(each for base in self.bases(cls) for each in self.mro(base))]
            self._orders[cls] = list(dict.fromkeys(reversed(walk)))[::-1]
        return self._orders[cls]

    @cached_property
    def engine_modules(self) -> list[Module]:
        engines = (package for package in self.packages if package != "echodraft")
        return [module for engine in engines for module in self.modules(engine)]

    @cached_property
    def _classes(self) -> dict[str, str]:
        return {
            name: f"{module.name}.{name}"
            for module in self.engine_modules
            for name in re.findall(r"\nclass (\w+)", f"\n{module.text}")
        }

    def engine_mentions(self, name: str) -> bool:
        """Whether any code of the engine defines `name`, or uses it as an attribute."""
        pattern = re.compile(rf"(\.|def |class ){name}\b|^\s*{name}\s*[:=]", re.MULTILINE)
        return any(name in each.text and pattern.search(each.text) for each in self.engine_modules)


def dotted(node: ast.AST) -> str | None:
    """The text of an expression such as `a.b.c`."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def has_decorator(function: Function, name: str) -> bool:
    return any((dotted(each) or "").split(".")[-1] == name for each in function.decorator_list)


def _local_class(module: Module, name: str) -> Definition | None:
    if f" class {name}" not in module.text:
        return None
    classes = (node for node in module.nodes if isinstance(node, ast.ClassDef))
    nodes = tuple(node for node in classes if node.name == name)
    return Definition(f"{module.name}.{LOCAL}.{name}", module, nodes) if nodes else None


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """The statements of one scope, with those under each `if`, `try` and `with`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(ast.iter_child_nodes(node))
        elif isinstance(node, ast.stmt):
            yield node


def _bindings(statements: Iterable[ast.stmt], prefix: str = "") -> dict[str, list[ast.stmt]]:
    """The statements that bind each name, among the names that start with `prefix`."""
    found = defaultdict(list)
    for node in statements:
        names: list[str | None] = []
        if isinstance(node, Function | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names += map(dotted, getattr(target, "elts", [target]))
        for name in filter(None, names):
            if name.startswith(prefix) and "." not in name.removeprefix(prefix):
                found[name.removeprefix(prefix)].append(node)
    return dict(found)
