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


def core_runs_alone(engine: str, enforce: bool = True) -> bool:
    """Whether only the adapter's core runs, with no hook. vLLM's does on a newer release."""
    version, supported = installed_version(engine), SUPPORTED[engine]
    if engine != "vllm" or not enforce or version is None or version in supported:
        return False
    oldest = (each for each in supported if each.operator == ">=")
    return all(each.contains(version, prereleases=True) for each in oldest)


def core_refusal(what: str, way_out: str = "") -> StartupError:
    """For what the core of the vLLM adapter cannot serve rightly without its hooks."""
    return StartupError(
        f"{_mismatch('vllm')} Here it runs without its hooks, and cannot serve {what}. "
        f"{way_out or 'Start without --speculative-config'}, install a supported release, or set "
        "ECHODRAFT_CHECK_VERSION=0 to try the hooks."
    )


def check_engine_version(engine: str, enforce: bool = True) -> str | None:
    """Raise `StartupError` if `engine`'s release is unsupported, or else return a warning."""
    if (version := installed_version(engine)) is not None and version in SUPPORTED[engine]:
        return None
    mismatch = _mismatch(engine)
    if core_runs_alone(engine, enforce):
        return (
            f"{mismatch} It drafts without its hooks, at stock speculation's shape and with each "
            "request apart. Off are trimming, cache_salt scopes, ECHODRAFT_SHARE, predictions, "
            "plain decoding's text for a seed, live flags, echodraft's metrics, and one-token "
            "deltas for tool and reasoning parsers. ECHODRAFT_CHECK_VERSION=0 tries the hooks."
        )
    if not enforce:
        return (
            f"{mismatch} ECHODRAFT_CHECK_VERSION=0 tries it anyway. Every hook is still checked, "
            "but not what the engine does around it: compare outputs with `echodraft ab`."
        )
    raise StartupError(
        f"{mismatch} Install a supported release, set ECHODRAFT_CHECK_VERSION=0 to try this one, "
        "or set ECHODRAFT=0 to run the stock engine."
    )


def _mismatch(engine: str) -> str:
    version = installed_version(engine) or "of unknown version"
    return f"echodraft supports {engine}{SUPPORTED[engine]}, but this is {engine} {version}."
