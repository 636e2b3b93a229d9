"""An engine's pull requests on disk, and the release that they are made against."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent
UV = FOLDER.parent / ".venvs/uv/bin/uv"
RELEASES = FOLDER.parent / ".venvs/releases"
# Where each upstream repository keeps its Python package.
PACKAGE_PATHS = {"sglang": "python/sglang", "vllm": "vllm"}
_HAS_SOURCE_DISTRIBUTION = {"vllm"}
_UNEARTH = "unearth==0.19.0"

# A user's own git settings must not change what is written.
_GIT_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_SYSTEM": os.devnull,
    "GIT_AUTHOR_NAME": "echodraft",
    "GIT_AUTHOR_EMAIL": "echodraft@example.invalid",
    "GIT_COMMITTER_NAME": "echodraft",
    "GIT_COMMITTER_EMAIL": "echodraft@example.invalid",
}


class CommandError(RuntimeError):
    """A tool failed. The message has its output."""


def run(*command: object, **options: Any) -> str:
    """The command's standard output."""
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise CommandError(f"`{' '.join(words)}` failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def git(repository, *arguments):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return run("git", "-C", repository, *arguments, env=inherited | _GIT_ENV)


def fetch_release(engine: str, version: str) -> Path:
    """The release's files at the upstream repository's paths. They are cached: do not edit them."""
    unpack = _unpack_source if engine in _HAS_SOURCE_DISTRIBUTION else _unpack_wheel
    return _cached(f"{engine}-{version}", unpack, engine, version)


def fetch_package(engine: str, version: str) -> Path:
    """The Python package as the release's wheel has it, without its compiled libraries."""
    suffix = "-wheel" if engine in _HAS_SOURCE_DISTRIBUTION else ""
    tree = _cached(f"{engine}-{version}{suffix}", _unpack_wheel, engine, version)
    return tree / PACKAGE_PATHS[engine]


def newest_version(engine: str) -> str:
    """The newest release on the package index, also if it has dropped our version of Python."""
    finder = "unearth.PackageFinder(ignore_compatibility=True)"
    script = f"import unearth; print({finder}.find_best_match({engine!r}).best.version)"
    return _uv("tool", "run", "--from", _UNEARTH, "python", "-c", script).strip()


def _cached(name: str, unpack: Callable[[str, str, Path], None], engine: str, version: str) -> Path:
    release = RELEASES / name
    if not release.exists():
        RELEASES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=RELEASES) as scratch:
            unpack(engine, version, tree := Path(scratch, name))
            if not release.exists():  # another check may have fetched it meanwhile
                tree.rename(release)
    return release


def _unpack_wheel(engine: str, version: str, tree: Path) -> None:
    wheel = tree.with_name("wheel")
    options = "--python", sys.executable, "--no-deps", "--only-binary=:all:", "--target", wheel
    _uv("pip", "install", *options, f"{engine}=={version}")
    libraries = shutil.ignore_patterns("*.so", "*.so.*")
    shutil.copytree(wheel / engine, tree / PACKAGE_PATHS[engine], ignore=libraries)


def _unpack_source(engine: str, version: str, tree: Path) -> None:
    # pip and uv would build the source distribution just to download it.
    _uv("tool", "run", _UNEARTH, "--no-binary", "-d", tree.parent, f"{engine}=={version}")
    with tarfile.open(f"{tree}.tar.gz") as archive:
        archive.extractall(tree.parent, filter="data")


def _uv(*arguments: object) -> str:
    if not UV.exists():
        raise CommandError(f"{UV} is missing: run `make {UV.relative_to(FOLDER.parent)}`")
    return run(UV, *arguments)


@dataclass(frozen=True)
class PullRequest:
    """A folder with the description in README.md, and a patch for each commit."""

    folder: Path

    @property
    def name(self):
        return self.folder.name

    @property
    def description(self):
        return (self.folder / "README.md").read_text()

    @property
    def patches(self):
        return sorted(self.folder.glob("*.patch"))

    @property
    def base(self):
        """The pull request that the description says this one builds on, if any."""
        line = re.search(r"^Builds on `(.+?)`", self.description, re.M)
        if line and not (self.folder.parent / line[1]).is_dir():
            raise CommandError(f"{self.folder}/README.md builds on {line[1]}, which is not there")
        return line and PullRequest(self.folder.parent / line[1])

    @property
    def stack(self):
        """What it builds on, from the release up, and then itself."""
        stack = [self]
        while base := stack[0].base:
            if base in stack:
                raise CommandError(f"{base.folder} builds on itself")
            stack.insert(0, base)
        return stack


@dataclass(frozen=True)
class Series:
    """All the pull requests for one engine."""

    engine: str
    root: Path = FOLDER

    @property
    def folder(self):
        return self.root / self.engine

    @property
    def version(self):
        return (self.folder / "RELEASE").read_text().strip()

    @property
    def pull_requests(self):
        """Each comes after the one that it builds on."""
        found = (PullRequest(path.parent) for path in self.folder.glob("*/README.md"))
        return sorted(found, key=lambda each: [below.name for below in each.stack])

    @property
    def patches(self):
        return [patch for each in self.pull_requests for patch in each.patches]


def touched_paths(*patches):
    """The upstream paths that the patches change or add."""
    texts = (patch.read_text() for patch in patches)
    return sorted({path for text in texts for path in re.findall(r"^\+\+\+ b/(\S+)", text, re.M)})
