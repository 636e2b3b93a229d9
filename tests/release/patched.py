"""Apply a series to its release, and put the result into an environment."""

import shutil
from pathlib import Path

from patches.series import PACKAGE_PATHS, fetch_release, git, touched_paths
from tests.rigs.environment import link_tree, replace


def apply_series(series, folder):
    """Each touched file's text, or `None`, before any patch and then after each one."""
    release, paths = fetch_release(series.engine, series.version), touched_paths(*series.patches)
    for path in paths:
        if (release / path).exists():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(release / path, folder / path)
    git(folder, "init", "-q")
    git(folder, "add", "--all")
    git(folder, "commit", "-qm", series.version)

    def read():
        return {p: (folder / p).read_text() if (folder / p).exists() else None for p in paths}

    states = [read()]
    for patch in series.patches:
        git(folder, "am", "--keep-non-patch", "--whitespace=error", patch)
        states.append(read())
    return states


class PatchedEngine:
    """An environment, and beside it the tests of the upstream repository."""

    def __init__(self, series, environment):
        self.environment = environment
        self.checkout = environment.folder / "upstream"
        self._package = Path(PACKAGE_PATHS[series.engine])
        self._states = apply_series(series, environment.folder / "applied")
        if (tests := fetch_release(series.engine, series.version) / "tests").exists():
            link_tree(tests, self.checkout / "tests")

    def apply(self, *, code=-1, tests=-1):
        """Take the engine's code and its tests each from after so many patches, by default all."""
        for path in self._states[0]:
            if Path(path).is_relative_to(self._package):
                installed = self.environment.packages / Path(path).relative_to(self._package.parent)
                replace(installed, self._states[code][path])
            else:
                replace(self.checkout / path, self._states[tests][path])
