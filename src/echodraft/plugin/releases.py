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


def check_engine_version(engine: str, enforce: bool = True) -> str | None:
    """Raise `StartupError` if `engine`'s release is unsupported, or else return a warning."""
    version = installed_version(engine)
    if version is None:
        version = "of unknown version"
    elif version in SUPPORTED[engine]:
        return None
    mismatch = f"echodraft supports {engine}{SUPPORTED[engine]}, but this is {engine} {version}."
    if not enforce:
        return (
            f"{mismatch} ECHODRAFT_CHECK_VERSION=0 tries it anyway. Every hook is still checked, "
            "but not what the engine does around it: compare outputs with `echodraft ab`."
        )
    raise StartupError(
        f"{mismatch} Install a supported release, set ECHODRAFT_CHECK_VERSION=0 to try this one, "
        "or set ECHODRAFT=0 to run the stock engine."
    )
