"""Check our assumptions against each supported release, or list what another release changes."""

import argparse
import gc
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.version import InvalidVersion, Version

from contract import records
from contract.checks import Contract
from echodraft.plugin.releases import SUPPORTED
from patches.series import CommandError, fetch_package, newest_version

FOLDER = Path(__file__).parent
OURS = FOLDER.parent / "src/echodraft"


def listed(engine: str) -> dict[str, dict[str, str]]:
    """The engine's supported versions, each with the names that it lacks."""
    return tomllib.loads((FOLDER / "releases.toml").read_text())[engine]


def load(engine: str, versions: Iterable[str]) -> Contract:
    return Contract(OURS, {each: fetch_package(engine, each) for each in versions}, listed(engine))


def check_supported(engine: str, save: bool) -> bool:
    contract, passed = load(engine, listed(engine)), True
    for version in listed(engine):
        record, path = contract.records[version], FOLDER / f"records/{engine}-{version}.json"
        faults = [*_range_faults(engine, version), *contract.faults(version)]
        if save and not faults:
            records.save(record, path)
        faults = faults or list(records.stale_entries(record, path))
        passed &= _report(f"{engine} {version}: {len(record)} names", faults, "fault")
    return passed


def _range_faults(engine: str, version: str) -> Iterator[str]:
    if version not in SUPPORTED[engine]:
        yield f"releases.toml lists it, but pyproject.toml has {engine}{SUPPORTED[engine]}"


def compare(engine: str, version: str) -> bool:
    """Compare with the supported release before `version`, or else with the one after it."""
    others = sorted((each for each in listed(engine) if each != version), key=Version)
    if not others:
        raise LookupError(f"{version} is the only supported release, so none can be compared to it")
    nearest = [others[0], *(each for each in others if Version(each) < Version(version))][-1]
    changes = list(load(engine, [nearest, version]).changes(nearest, version))
    return _report(f"{engine} {nearest} to {version}", changes, "change")


def check_newest(engine: str) -> bool:
    version = newest_version(engine)
    if version in listed(engine):
        print(f"{engine} {version} is the newest release, and is supported")
        return True
    return compare(engine, version)


def _report(title: str, findings: list[str], noun: str) -> bool:
    print(f"{title}, {len(findings) or 'no'} {noun}{'s' * (len(findings) > 1)}")
    for each in findings:
        print(f"\n{each}")
    if findings:
        print()
    return not findings


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m contract", description=__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "release", nargs="?", help="such as vllm==0.37.0, or `newest` for each engine"
    )
    mode.add_argument("--save", action="store_true", help="rewrite the supported releases' records")
    options = parser.parse_args(arguments)
    engine, _, version = (options.release or "").partition("==")
    try:
        if not options.release:
            results = [check_supported(each, options.save) for each in SUPPORTED]
        elif options.release == "newest":
            results = [check_newest(each) for each in SUPPORTED]
        elif engine in SUPPORTED and version:
            results = [compare(engine, version)]
        else:
            parser.error(f"give `newest` or ENGINE==VERSION, where ENGINE is in {[*SUPPORTED]}")
    except (CommandError, InvalidVersion, LookupError) as error:
        parser.exit(2, f"contract: {error}\n")
    return 0 if all(results) else 1


if __name__ == "__main__":
    gc.disable()  # every syntax tree lives to the end, so to collect only costs time
    sys.exit(main())
