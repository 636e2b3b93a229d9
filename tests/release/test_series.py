"""Both series still apply to their releases, and are fit to submit. No engine runs here."""

import email.policy
import re
import shutil
import subprocess
import sys

import pytest

from echodraft.plugin.versions import SUPPORTED
from patches import regenerate
from patches.series import (
    COVER_LETTER,
    FOLDER,
    PACKAGE_PATHS,
    UV,
    CommandError,
    Series,
    fetch_release,
    git,
    run,
    touched_paths,
)
from tests.release.patched import apply_series
from tests.rigs.environment import link_tree, replace

# The hooks of each project's .pre-commit-config.yaml that format or lint Python.
FORMATTERS = {
    "sglang": (
        "isort==7.0.0 --check --profile=black --project=sglang",
        "ruff==0.15.1 check --isolated --select=F401,F821,F823,UP037",
        "ruff==0.15.1 format --isolated --check",
    ),
    "vllm": ("ruff==0.17.2 check", "ruff==0.17.2 format --check"),
}


@pytest.fixture(params=PACKAGE_PATHS)
def series(request):
    return Series(request.param)


def pinned_by_make(engine, folder):
    """The release that the Makefile would install, by the pyproject.toml in `folder`."""
    rule = f"pin: ; @echo $(call tested,{engine})"
    options = "--no-print-directory", "-f", FOLDER.parent / "Makefile", "--eval", rule
    return run("make", *options, "pin", cwd=folder).strip()


def test_make_refuses_an_extra_that_it_cannot_read(tmp_path):
    (tmp_path / "pyproject.toml").write_text('sglang = ["sglang~=1.1.0"]\n')
    with pytest.raises(CommandError, match="sglang>=FIRST,<END"):
        pinned_by_make("sglang", tmp_path)


def test_the_series_applies_to_the_release_that_the_tests_pin(series, tmp_path):
    assert pinned_by_make(series.engine, FOLDER.parent) == f"{series.engine}=={series.version}"
    assert series.version in SUPPORTED[series.engine]
    states = apply_series(series, tmp_path)
    assert len(states) == len(series.patches) + 1 > 1
    assert states[0] != states[-1]


def test_each_patch_has_a_tag_and_a_test_and_nothing_of_ours(series):
    for patch in series.patches:
        message = email.message_from_string(patch.read_text(), policy=email.policy.default)
        assert re.match(r"\[PATCH \d+/\d+\] \[\w", message["Subject"])
        assert any(path.startswith("test") for path in touched_paths(patch))
        assert not re.search("echodraft|signed-off-by", message.get_payload(), re.I)


def test_the_cover_letter_lists_the_series(series):
    letter = (series.folder / COVER_LETTER).read_text()
    assert f"[PATCH 0/{len(series.patches)}]" in letter
    assert series.version in letter


@pytest.mark.slow
def test_the_series_passes_its_projects_formatters(series, tmp_path):
    patched, tree = apply_series(series, tmp_path / "applied")[-1], tmp_path / "tree"
    # vLLM's rules are in its release, and depend on which other modules exist.
    link_tree(fetch_release(series.engine, series.version), tree)
    for path, text in patched.items():
        replace(tree / path, text)
    files = [path for path in patched if path.endswith(".py")]
    for formatter in FORMATTERS[series.engine]:
        command = UV, "tool", "run", *formatter.split(), *files
        assert subprocess.run(command, cwd=tree, check=False).returncode == 0


class TestRegeneration:
    """On releases that hold only the files which the vLLM series touches."""

    CHANGED = "vllm/v1/core/sched/output.py"

    @pytest.fixture
    def copy(self, tmp_path, monkeypatch):
        series = Series("vllm", tmp_path / "patches")
        shutil.copytree(Series("vllm").folder, series.folder)
        self.tree, self.next_release = tmp_path / "tree", tmp_path / "9.0"
        pinned = tmp_path / series.version
        apply_series(series, pinned)
        git(pinned, "reset", "--hard", f"HEAD~{len(series.patches)}")
        shutil.rmtree(pinned / ".git")
        shutil.copytree(pinned, self.next_release)
        monkeypatch.setattr(regenerate, "fetch_release", lambda _, version: tmp_path / version)

        def command(*options):
            arguments = "vllm", self.tree, "--patches", series.root, *options
            monkeypatch.setattr(sys, "argv", ["regenerate", *map(str, arguments)])
            regenerate.main()

        self.command = command
        return series

    def edit_next_release(self, old, new):
        path = self.next_release / self.CHANGED
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    @staticmethod
    def files(series):
        return {path.name: path.read_text() for path in series.folder.iterdir()}

    def test_the_same_release_changes_nothing(self, copy):
        self.command("--release", copy.version)
        assert self.files(copy) == self.files(Series("vllm"))

    def test_a_new_release_gets_patches_that_apply_to_it(self, copy):
        self.edit_next_release("DeepSeek-V4.1 only", "Some models only")  # a line of context
        self.command("--release", "9.0")
        assert copy.version == "9.0"
        for patch in copy.patches:
            git(self.next_release, "apply", patch)
        assert "cache_salt" in (self.next_release / self.CHANGED).read_text()

    def test_a_conflict_waits_to_be_resolved(self, copy):
        self.edit_next_release("replay_start: int = 0", "replay_start: int = -1")
        with pytest.raises(SystemExit, match=r"(?s)CONFLICT.*output\.py.*Finish the rebase"):
            self.command("--release", "9.0")
        with pytest.raises(SystemExit, match="unfinished rebase"):
            self.command()
        assert self.files(copy) == self.files(Series("vllm"))

        git(self.tree, "rebase", "--skip")
        self.command()
        assert (copy.version, len(copy.patches)) == ("9.0", len(Series("vllm").patches) - 1)
