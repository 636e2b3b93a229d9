"""The engine releases that the plugins support."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from echodraft.plugin.hooks import StartupError

# As the package's extras for the engines declare them.
SUPPORTED = {
    requirement.name: SpecifierSet(str(requirement.specifier), prereleases=True)
    for requirement in map(Requirement, metadata.requires("echodraft") or ())
    if requirement.name in ("sglang", "vllm")
}


def installed_version(engine: str) -> str | None:
    try:
        return metadata.version(engine)
    except metadata.PackageNotFoundError:
        return None


def check_engine_version(engine: str) -> None:
    """Raise `StartupError` unless the installed release of `engine` is supported."""
    version = installed_version(engine)
    if version is None:
        version = "of unknown version"
    elif version in SUPPORTED[engine]:
        return
    raise StartupError(
        f"echodraft supports {engine}{SUPPORTED[engine]}, but this is {engine} {version}. "
        "Install a supported release, or set ECHODRAFT=0 to run the stock engine."
    )
