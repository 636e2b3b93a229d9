"""The GPU benchmark, which also checks the drafts against the host backend's."""

import os
import subprocess
import sys

import pytest

from tests.rigs.server import engine_environment
from tests.rigs.vllm import RIG_ENV


def run_benchmark(env, *arguments):
    command = [sys.executable, "benchmarks/gpu_drafters.py", *arguments]
    output = subprocess.check_output(command, env=engine_environment(env), text=True)
    return [line for line in output.splitlines() if line.endswith(" same")]


def test_it_runs_in_the_interpreter():
    assert len(run_benchmark(RIG_ENV, "--batches", "2", "--contexts", "200", "--steps", "2")) == 1


@pytest.mark.gpu
@pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "0", reason="`make test-gpu` runs it")
def test_on_a_gpu_the_drafts_are_the_hosts():
    assert len(run_benchmark({"VLLM_PLUGINS": ""}, "--steps", "20")) == 9
