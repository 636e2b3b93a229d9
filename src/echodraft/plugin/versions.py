"""The engine releases that the plugins support."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from echodraft.plugin.hooks import StartupError

SUPPORTED = {
    "sglang": SpecifierSet(">=1.0.1,<1.1", prereleases=True),
    "vllm": SpecifierSet(">=0.35.0,<0.36", prereleases=True),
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
