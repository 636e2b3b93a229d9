"""Read files at a pinned revision from the user's git clones."""

import subprocess
from dataclasses import dataclass
from pathlib import Path


class SourceError(Exception):
    """A trace cannot be built from the clones. The message names the cause."""


@dataclass(frozen=True)
class Source:
    """A commit of a GitHub repository."""

    repository: str  # owner/name
    revision: str


class Clone:
    """A source in `root/owner/name`. What is checked out there does not matter."""

    def __init__(self, root: Path, source: Source) -> None:
        self._folder, self._revision = root / source.repository, source.revision
        url = f"https://github.com/{source.repository}"
        if not self._folder.is_dir():
            raise SourceError(f"{self._folder} does not exist: git clone {url} {self._folder}")
        self._git(
            f"is not a clone with revision {source.revision} of {url}",
            *("cat-file", "-e", f"{source.revision}^{{commit}}"),
        )

    def read(self, path: str) -> bytes:
        problem = f"lacks {path} at revision {self._revision}"
        return self._git(problem, "cat-file", "blob", f"{self._revision}:{path}")

    def files(self, folder: str) -> list[str]:
        """The paths under `folder`, sorted."""
        problem = f"lacks {folder}/ at revision {self._revision}"
        names = self._git(problem, "ls-tree", "-rz", "--name-only", f"{self._revision}:{folder}")
        return sorted(f"{folder}/{name}" for name in names.decode().split("\0") if name)

    def _git(self, problem: str, *arguments: str) -> bytes:
        result = subprocess.run(["git", "-C", self._folder, *arguments], capture_output=True)
        if result.returncode:
            detail = result.stderr.decode(errors="replace").strip()
            raise SourceError(f"{self._folder} {problem} (git: {detail})")
        return result.stdout
