"""What the contract says of a release that is not supported yet."""

import pytest

from contract import __main__ as command
from patches.series import fetch_package

ENGINE = '''
class Base:
    def propose(self, batch, steps=None):
        """Draft."""
        return batch + 1

class Head(Base): ...

class FlashBuilder: ...

class Runner:
    def __init__(self):
        self._budget = 0

    def sample(self, masks):
        return f"{masks:>{2}}"

    def idle(self):
        self.head.propose(None)

def unused(): ...
'''
ADAPTER = """
from vllm.core import Head

class Ours(Head):
    @override
    def propose(self, batch, steps=None): ...

    def reset(self): ...

@hook("vllm.core.Runner.sample", retired_by="")
def sample(original, runner, masks):
    runner._budget

ALLOWED = ["FlashBuilder"]
"""
HOOKED = "vllm.core.Runner.sample hooked by sample (plugin/vllm/code.py:10)"
OVERRIDDEN = "overridden by Ours.propose (plugin/vllm/code.py:5)"
SUBCLASSED = "subclassed by Ours (plugin/vllm/code.py:3)"


@pytest.fixture
def changes(project):
    project.adapter({"vllm.core.Runner": ("_budget",)}, code=ADAPTER)
    project.release("0.35.0", core=ENGINE)

    def after_replacing(old, new):
        assert old in ENGINE
        project.release("0.37.0", core=ENGINE.replace(old, new))
        return project.findings("vllm==0.37.0")

    return after_replacing


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Draft."""', '"""Other words."""'),
        ("batch + 1", "(\n            batch + 1  # a comment\n        )"),
        ("def unused(): ...", "def unused(more): return more"),
    ],
)
def test_what_cannot_matter_is_not_listed(changes, old, new):
    assert changes(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("def sample(", "def draw(", f"GONE {HOOKED}"),
        ("FlashBuilder", "Flash", "GONE FlashBuilder named in plugin/vllm/code.py:13"),
        ("def propose(", "def draft(", f"GONE vllm.core.Head.propose {OVERRIDDEN}"),
        ("def propose(", "def draft(", f"NEW METHOD vllm.core.Base.draft {SUBCLASSED}"),
        ("def propose(", "def draft(", f"REMOVED METHOD vllm.core.Base.propose {SUBCLASSED}"),
        ("self, masks", "self, masks, rows", f"SIGNATURE {HOOKED} + rows"),
        ("self, masks", "self, masks, rows", "Runner.sample: it does not take rows"),
        ("(Base): ...", "(Base):\n    def reset(self): ...", "Head.reset, and lacks @override"),
        ("(None)", "(None, steps=0)", f"Base.propose from vllm.core:idle {OVERRIDDEN} + steps"),
        ("batch + 1", "batch + 2", '"""Draft.""" - return batch + 1 + return batch + 2'),
        ("batch + 1", "batch + 1.0", f"BODY vllm.core.Base.propose {OVERRIDDEN} --- 0.35.0"),
        ("_budget = 0", "_budget = []", "- self._budget = 0 + self._budget = []"),
    ],
)
def test_each_kind_of_change_is_listed_with_our_code(changes, old, new, finding):
    assert any(finding in each for each in changes(old, new))


def test_a_class_that_moved_behind_a_star_import_is_followed(project, changes):
    project.release("0.37.0", heads=ENGINE)
    assert changes(ENGINE, "from vllm.heads import *") == []


def test_a_hash_is_the_same_on_each_version_of_python(project, changes):
    """Python 3.12 parses this body's f-string into other nodes, and 3.13 dumps other fields."""
    record = command.load("vllm", ["0.35.0"]).records["0.35.0"]
    assert record["vllm.core.Runner.sample"]["body"] == "bfea926d66ac8c20"


def test_the_newest_release_is_compared_with_the_nearest_supported_one(
    project, changes, monkeypatch
):
    project.release("0.36.0")
    project.support('[vllm."0.35.0"]\n[vllm."0.36.0"]')
    monkeypatch.setattr(command, "newest_version", lambda engine: "0.36.0")
    assert project.run("newest") == (0, "vllm 0.36.0 is the newest release, and is supported\n")
    changes("batch + 1", "batch")
    monkeypatch.setattr(command, "newest_version", lambda engine: "0.37.0")
    status, output = project.run("newest")
    assert (status, output.splitlines()[0]) == (1, "vllm 0.36.0 to 0.37.0, 1 change")


@pytest.mark.parametrize("release", ["0.37.0", "tgi==1.0", "vllm==next", "vllm==0.35.0"])
def test_a_release_that_cannot_be_compared_is_refused(project, changes, release):
    with pytest.raises(SystemExit, match="2"):
        project.run(release)


def test_it_points_to_what_vllm_0_36_broke(project, monkeypatch):
    """Each of these kept its name, and crashed or gave wrong tokens under an adapter for 0.35."""
    monkeypatch.setattr(command, "fetch_package", fetch_package)
    code = """
        from vllm.v1.worker.gpu.spec_decode.adaptive_verification import AdaptiveVerificationManager
        from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

        class Lengths(AdaptiveVerificationManager):
            def get_num_tokens(self, num_tokens_per_req, draft_tokens): ...

        class Speculator(BaseSpeculator):
            def propose(self, *inputs, **options): ...

        @hook("vllm.v1.worker.gpu.model_runner.GPUModelRunner.sample_tokens", retired_by="")
        def sample_tokens(original, runner, grammar_output): ...
    """
    project.adapter(code=code)
    findings = project.findings("vllm==0.36.0")
    for kind, *parts in (
        ("SIGNATURE", "by Lengths.get_num_tokens", "+ scheduled_drafts: np.ndarray"),
        ("NEW METHOD", "Manager.refill_draft_budget subclassed by Lengths"),
        ("CALL", ":_dummy_run overridden by Speculator.propose", "+ num_speculative_tokens"),
        ("BODY", "by sample_tokens", "+ return self.kv_connector.add_kv_checksums(async_output)"),
    ):
        assert any(each.startswith(kind) and all(map(each.count, parts)) for each in findings), kind
