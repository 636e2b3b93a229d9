"""With echodraft not installed, each patch's test fails before it and passes after it,
and the patched engines serve.
"""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from patches.series import PACKAGE_PATHS, UV, Series, run, touched_paths
from tests.release.patched import PatchedEngine
from tests.release.serving import assert_lossless, echodraft_is_active, sglang_server, vllm_server
from tests.rigs import sglang, vllm
from tests.rigs.environment import VENVS, Environment
from tests.rigs.sampling import COIN_FLIPS, MAX_SCORE

pytestmark = pytest.mark.slow

RIGS = Path(sglang.__file__).parent
RIG_VARIABLES = {
    "cpu": sglang.CPU_ENV,
    "ascend": sglang.ASCEND_ENV,
    "vllm": vllm.RIG_ENV | vllm.FORK,
}
ASCEND_COMPILER = "triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11==3.1.0"


class Check(NamedTuple):
    rig: str
    failure: str  # what pytest must report without the patch
    select: str = ""  # which tests of the files that the patch touches


CHECKS = {
    ("sglang", 1): Check("ascend", "No module named 'sgl_kernel'"),
    ("sglang", 2): Check("cpu", "index .* is out of bounds"),
    ("sglang", 3): Check("cpu", "the draft branches"),
    ("sglang", 4): Check("cpu", "frequency of"),
    ("sglang", 5): Check("ascend", "only supports CUDA, CPU, or XPU"),
    ("sglang", 6): Check("compiler", "NoneType"),
    ("sglang", 7): Check("compiler", "uint32"),
    ("vllm", 1): Check("vllm", "padding counted", "padding_is_not_counted"),
    ("vllm", 2): Check("vllm", r"trim_draft_padding\s+E\s+Unexpected keyword", "only_valid_drafts"),
    ("vllm", 3): Check("vllm", "draft slots booked per step", "two_steps_ago or resumes_booking"),
    ("vllm", 4): Check("vllm", "no attribute 'cache_salt'", "cache_salt"),
    ("vllm", 5): Check("vllm", "drafted from another salt's response", "cache_salt"),
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    with (
        Environment("sglang", tmp_path_factory.mktemp("sglang")) as first,
        Environment("vllm", tmp_path_factory.mktemp("vllm")) as second,
    ):
        second.pip("install", "--no-deps", "tblib==3.2.2")  # vLLM's conftest.py imports it
        yield {each.engine: PatchedEngine(Series(each.engine), each) for each in (first, second)}


def rig_variables(rig, scratch):
    if rig != "compiler":
        return RIG_VARIABLES[rig]
    compiler = VENVS / "ascend-compiler"
    install = "pip", "install", "--python", sys.executable, "--no-deps", "--target", compiler
    run(UV, *install, *ASCEND_COMPILER)
    (scratch / "cann.py").write_text((RIGS / "cann.py").read_text())
    return sglang.ASCEND_ENV | {
        "PYTHONPATH": f"{compiler}:{scratch}:{sglang.ASCEND_ENV['PYTHONPATH']}",
        "PYTEST_PLUGINS": "cann",
        "TRITON_CACHE_DIR": str(scratch / "cache"),
        "TRITON_INTERPRET": "0",
    }


@pytest.mark.parametrize(
    ("engine", "number"),
    [(e, n + 1) for e in PACKAGE_PATHS for n in range(len(Series(e).patches))],
)
def test_a_patchs_test_fails_before_and_passes_after(engines, engine, number, tmp_path):
    check, patched = CHECKS[engine, number], engines[engine]
    files = [p for p in touched_paths(Series(engine).patches[number - 1]) if p.startswith("test")]
    variables = rig_variables(check.rig, tmp_path) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "--tb=short", "--disable-warnings", "--show-capture=no", "-k", check.select]
    if engine == "vllm":
        options.append("-x")  # most of its tests start an engine

    def run_tests(code):
        patched.apply(code=code, tests=number)
        command = "python", "-m", "pytest", *options, *files
        result = patched.environment.run(*command, env=variables, cwd=patched.checkout)
        print(result.stdout)
        return result

    assert re.search(rf"^E .*{check.failure}", run_tests(number - 1).stdout, re.M)
    assert run_tests(number).returncode == 0


@pytest.mark.parametrize("ascend", [False, True], ids=["cpu", "ascend"])
def test_patched_sglang_serves_by_itself(engines, reference, ascend):
    engines["sglang"].apply()
    with sglang_server(engines["sglang"].environment, ascend=ascend) as server:
        assert_lossless(server, reference)
        assert not echodraft_is_active(server)
        # Without the patches, a CPU would decode these greedily.
        sampling = {"temperature": 1.2, "top_k": 6, "ignore_eos": True}
        answers = server.generate([COIN_FLIPS] * 24, 9, sampling)
    assert sum(answer["meta_info"]["spec_num_correct_drafts"] for answer in answers) > 20
    outputs = json.dumps([[answer["output_ids"] for answer in answers], 1.2, 6])
    score = run(VENVS / "sglang/bin/python", "-m", "tests.rigs.sampling", outputs, cwd=VENVS.parent)
    assert float(score) < MAX_SCORE


def test_patched_vllm_serves_by_itself(engines, reference):
    engines["vllm"].apply()
    with vllm_server(engines["vllm"].environment, "suffix", trim_draft_padding=True) as server:
        assert_lossless(server, reference)
        assert not echodraft_is_active(server)
        lengths = {len(draft) for step in server.steps() for draft in step["drafts"]}
    assert {0, 4} < lengths
