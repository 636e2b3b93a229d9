"""The two checks: of a supported release, and of what another release changes."""

import difflib
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from contract import rules
from contract.assumptions import Adapter, Assumption, Use
from contract.records import Entry, describe
from contract.sources import Definition, Sources

# The most urgent come first.
_KINDS = "GONE", "SIGNATURE", "CALL", "NEW METHOD", "REMOVED METHOD", "BODY"


class Contract:
    """All that our source assumes of some releases of one engine.

    Args:
        ours: The folder of our package.
        packages: The folder of the engine's package, for each version.
        absent: For each version, the names that it is known to lack.
    """

    def __init__(
        self, ours: Path, packages: Mapping[str, Path], absent: Mapping[str, Iterable[str]]
    ) -> None:
        self.adapters = {
            version: Adapter(folder.name, Sources(ours, folder))
            for version, folder in packages.items()
        }
        self.absent = {version: set(absent.get(version, ())) for version in packages}
        # Which of our methods are overrides depends on the release, so all releases contribute.
        self.assumed: defaultdict[str, set[Assumption]] = defaultdict(set)
        for adapter in self.adapters.values():
            for each in adapter.assumptions():
                self.assumed[each.name].add(each)
        self.records = {version: self._record(version) for version in packages}

    def _record(self, version: str) -> dict[str, Entry | None]:
        sources = self.adapters[version].sources
        return {
            name: describe(sources, name, {each.use for each in self.assumed[name]})
            for name in sorted(self.assumed)
        }

    def faults(self, version: str) -> Iterator[str]:
        """What is wrong between our source and a supported release."""
        missing = {name for name, entry in self.records[version].items() if entry is None}
        for name in sorted(missing - self.absent[version]):
            yield f"NOT FOUND {name}{self._dependants(name)}"
        for name in sorted(self.absent[version]):
            if name not in missing:
                yield f"releases.toml lists {name} as absent, but it is there or we do not use it"
            elif all(name in names for names in self.absent.values()):
                yield f"no supported release has {name}{self._dependants(name)}"
        yield from self._broken_rules(version)
        yield from rules.unused_names(self.adapters[version])

    def changes(self, old: str, new: str) -> Iterator[str]:
        """What we depend on that differs between two releases."""
        before, after = self.records[old], self.records[new]
        # What one of our classes inherits is often what several do, so each finding is given once.
        findings: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
        for name, was in before.items():
            if was:
                for finding in self._differences(name, was, after[name], old, new):
                    findings[finding].append(name)
        broken_before = set(self._broken_rules(old))
        yield from (each for each in self._broken_rules(new) if each not in broken_before)
        for kind, name, detail in sorted(findings, key=lambda each: _KINDS.index(each[0])):
            dependants = self._dependants(*findings[kind, name, detail])
            yield f"{kind} {name}{dependants}\n{textwrap.indent(detail, '    ')}".rstrip()

    def _differences(
        self, name: str, was: Entry, now: Entry | None, old: str, new: str
    ) -> Iterator[tuple[str, str, str]]:
        """The kind, the name where it is defined, and the detail of each difference."""
        if now is None:
            yield "GONE", name, ""
            return
        defined = self._find(name, new).name
        if was["signature"] != now["signature"]:
            yield "SIGNATURE", defined, _changed_parts(was["signature"], now["signature"])
        for caller, keywords in now.get("calls", {}).items():
            if keywords != (earlier := was.get("calls", {}).get(caller, "")):
                yield "CALL", f"{defined} from {caller}", _changed_parts(earlier, keywords)
        methods, earlier_methods = set(now.get("methods", ())), set(was.get("methods", ()))
        for method in sorted(methods - earlier_methods):
            yield "NEW METHOD", self._find(f"{name}.{method}", new).name, ""
        for method in sorted(earlier_methods - methods):
            yield "REMOVED METHOD", self._find(f"{name}.{method}", old).name, ""
        if was.get("body") != now.get("body"):
            (old_place, before), (new_place, after) = (self._source(name, v) for v in (old, new))
            lines = difflib.unified_diff(before, after, old_place, new_place, lineterm="")
            yield "BODY", defined, "\n".join(lines)

    def _broken_rules(self, version: str) -> Iterator[str]:
        adapter = self.adapters[version]
        yield from rules.misfit_hooks(adapter)
        yield from rules.unmarked_overrides(adapter, set().union(*self.absent.values()))
        yield from rules.undeclared_names(adapter)

    def _dependants(self, *names: str) -> str:
        assumptions = {each for name in names for each in self.assumed[name]}
        if any(each.use is Use.SUBCLASS for each in assumptions):  # its import says no more
            assumptions = {each for each in assumptions if each.use is not Use.IMPORT}
        lines = []
        for use in Use:
            if places := sorted({each.place for each in assumptions if each.use is use}):
                lines.append(f"\n    {use.value} {', '.join(places)}")
        return "".join(lines)

    def _find(self, name: str, version: str) -> Definition:
        found = self.adapters[version].sources.find(name)
        assert found, name
        return found

    def _source(self, name: str, version: str) -> tuple[str, list[str]]:
        """Where a release defines a name, and the lines that do."""
        found = self._find(name, version)
        if not (found.module and found.nodes):
            return version, []
        text, lines = found.module.text.split("\n"), []
        for node in found.nodes:
            first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
            lines += text[first - 1 : node.end_lineno]
        return f"{version} {found.module.name}, line {found.nodes[0].lineno}", lines


def _changed_parts(old: str, new: str) -> str:
    """Only the parameters that differ, since a configuration class has hundreds."""
    before, after = (re.findall(r"[^\s,()](?:[^,()\[]|\[[^]]*\])*", each) for each in (old, new))
    changed = (line for line in difflib.ndiff(before, after) if line[0] in "-+")
    return "\n".join(changed)
