"""Rebase a patch series onto a release of its engine, and write it anew. See docs/patches.md."""

import argparse
import email.policy
import re
import shutil
import sys
import tempfile
from pathlib import Path

from patches.series import (
    COVER_LETTER,
    FOLDER,
    PACKAGE_PATHS,
    CommandError,
    Series,
    fetch_release,
    git,
)

BRANCH = "series"


def commit_release(tree, engine, version):
    """Make the release the whole content of the next commit, and tag that with its version."""
    git(tree, "rm", "-rq", "--ignore-unmatch", ".")
    shutil.copytree(fetch_release(engine, version), tree, dirs_exist_ok=True)
    git(tree, "add", "--all")
    git(tree, "commit", "-qm", f"{engine} {version}")
    git(tree, "tag", version)


def rebase(series, version, tree):
    """Make `tree` a repository in which the series is a branch on top of `version`."""
    tree.mkdir(parents=True)
    git(tree, "init", "-qb", "releases")
    git(tree, "config", "core.looseCompression", "0")  # it is large and short-lived
    git(tree, "config", "gc.auto", "0")
    commit_release(tree, series.engine, series.version)
    if version != series.version:
        commit_release(tree, series.engine, version)
    git(tree, "switch", "-qc", BRANCH, series.version)
    git(tree, "am", "--keep-non-patch", *series.patches)
    git(tree, "rebase", "--onto", version, series.version)


def write(series, tree):
    """Replace the series with the commits of `tree`. The cover letter keeps its text."""
    if git(tree, "branch", "--show-current").strip() != BRANCH or git(tree, "status", "-suno"):
        raise CommandError(f"{tree} has an unfinished rebase or uncommitted changes")
    version = git(tree, "describe", "--tags", "--abbrev=0").strip()
    old_letter = (series.folder / COVER_LETTER).read_text()
    letter = email.message_from_string(old_letter, policy=email.policy.default)
    subject = re.sub(r"^\[PATCH[^]]*\] ", "", letter["Subject"])
    # git appends a list of the commits under their author's name.
    text = re.split(r"^\S.* \(\d+\):$", letter.get_payload(), flags=re.M)[0].strip()
    git(tree, "config", f"branch.{BRANCH}.description", f"{subject}\n\n{text}")
    with tempfile.TemporaryDirectory() as scratch:
        options = "--cover-letter", "--cover-from-description=subject", "--zero-commit"
        git(
            tree, "format-patch", *options, "--no-signature", "--full-index", "-o", scratch, version
        )
        new_letter = Path(scratch, COVER_LETTER)
        if not new_letter.exists():
            raise CommandError(f"{series.engine} {version} has every patch: delete the series")
        date = f"Date: {letter['Date']}"  # or every run would change the file
        new_letter.write_text(re.sub(r"(?m)^Date: .*", date, new_letter.read_text(), count=1))
        for patch in series.patches:
            patch.unlink()
        for patch in Path(scratch).iterdir():
            shutil.copy(patch, series.folder)
    (series.folder / "RELEASE").write_text(f"{version}\n")


def main():
    parser = argparse.ArgumentParser(prog="python -m patches.regenerate", description=__doc__)
    parser.add_argument("engine", choices=PACKAGE_PATHS)
    parser.add_argument("tree", type=Path, help="the git repository to work in, which is kept")
    parser.add_argument(
        "--release", help="make TREE anew, on this release; without it, write what TREE holds"
    )
    parser.add_argument("--patches", type=Path, default=FOLDER, help="the folder of both series")
    arguments = parser.parse_args()
    series, tree = Series(arguments.engine, arguments.patches.resolve()), arguments.tree
    if arguments.release and tree.exists():
        parser.error(f"{tree} exists: name a new folder, or drop --release to write what it holds")
    if not arguments.release and not (tree / ".git").exists():
        parser.error(f"{tree} is no git repository: pass --release to make it")
    try:
        if arguments.release:
            fetch_release(series.engine, arguments.release)
            rebase(series, arguments.release, tree)
        write(series, tree)
    except CommandError as error:
        if (tree / ".git/rebase-merge").exists():
            sys.exit(f"{error}\nFinish the rebase in {tree}, then run this without --release.")
        sys.exit(str(error))
    print(f"Wrote {len(series.patches)} patches for {series.engine} {series.version}.")
    print(f"Run `make check-patches`, and bring {COVER_LETTER} up to date with what ran.")


if __name__ == "__main__":
    main()
