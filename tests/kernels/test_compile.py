"""Every launch compiles for real GPUs, once, and keeps its values in registers."""

import json
import os
import subprocess
import sys

import pytest

TARGETS = ["sm_80", "sm_90", "sm_100", "gfx942"]
KERNELS = ["decay", "grow", "insert", "learn", "probe", "scan", "start"]


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        *((target, {}) for target in TARGETS),
        *((target, {"preloaded": True}) for target in TARGETS),
        pytest.param("sm_90", {"memory_mb": 0, "max_draft_tokens": 1}, marks=pytest.mark.slow),
        pytest.param("sm_90", {"max_draft_tokens": 255}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_kernel_compiles_once_with_no_spill(target, settings):
    command = [sys.executable, "-m", "tests.rigs.triton_compile", target, json.dumps(settings)]
    output = subprocess.check_output(command, env={**os.environ, "TRITON_INTERPRET": "0"})
    binaries = json.loads(output)
    assert sorted(binary["kernel"].removesuffix("_kernel") for binary in binaries) == KERNELS
    assert [binary for binary in binaries if binary["spilled"]] == []
