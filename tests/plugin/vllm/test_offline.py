"""`vllm.LLM`, as a trainer or a batch job uses it."""

import contextlib
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.exceptions import VLLMValidationError

from tests.rigs.server import engine_environment
from tests.rigs.vllm import FORK, RIG_ENV, UNCHECKED
from tests.rigs.vllm_engine import EAGER
from tests.rigs.vllm_traffic import LETTERS, edited

PROMPT, TOKENS = b"Write letters:", 36
SMALL = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 2}
FLAGS = UNCHECKED | {"ECHODRAFT_TOKEN_COST": "0.05", "ECHODRAFT_MEMORY_MB": "1"}


@contextlib.contextmanager
def started(model, backend):
    flags = FLAGS | {"ECHODRAFT_BACKEND": backend, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with mock.patch.dict(os.environ, flags):
        llm = LLM(
            model,
            speculative_config={"method": "echodraft", "num_speculative_tokens": 8},
            kv_cache_memory_bytes=1 << 20,
            enable_sleep_mode=True,
            **SMALL | EAGER,
        )
    yield llm
    llm.llm_engine.engine_core.shutdown()


@pytest.fixture(scope="module", params=["host", "triton"])
def llm(request, tiny_model):
    with started(tiny_model, request.param) as llm:
        llm.backend = request.param
        yield llm


def write(llm, prediction=None, tokens=TOKENS, salt="offline", seed=1):
    """Letters that do not repeat, and the steps that they took."""
    extra = {} if prediction is None else {"extra_args": {"echodraft_prediction": prediction}}
    sampling = SamplingParams(max_tokens=tokens, seed=seed, **LETTERS, **extra)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    before = scheduler.current_step
    prompt = TokensPrompt(prompt_token_ids=[*PROMPT], cache_salt=salt)
    [output] = llm.generate(prompt, sampling, use_tqdm=False)
    return [*output.outputs[0].token_ids], scheduler.current_step - before


@pytest.fixture(scope="module")
def letters(tiny_plain):
    return tiny_plain.generate([*PROMPT], TOKENS, seed=1, **LETTERS)[0]


@pytest.mark.parametrize(
    "llm", ["host", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
def test_the_memory_outlasts_an_epoch_until_it_is_cleared(llm, letters):
    def steps():
        written, count = write(llm, tokens=12)
        assert written == letters[:12]
        return count

    cold = steps()
    assert cold >= 12
    for level in 1, 2:
        llm.sleep(level)
        llm.wake_up(["weights"])
        llm.collective_rpc("reload_weights")
        llm.wake_up(["kv_cache"])
        assert llm.reset_prefix_cache()
        assert steps() < 0.7 * cold, level
    llm.sleep(1)
    llm.collective_rpc("echodraft_clear_memory")
    llm.wake_up()
    assert steps() == cold


def test_a_prediction_is_a_source_for_its_request_alone(llm, letters):
    old = edited(letters)
    again, steps = write(llm, bytes(old).decode() if llm.backend == "host" else old, salt="edit")
    assert (again, steps < 0.4 * TOKENS) == (letters, True), steps
    # One request writes something else. The next, in its row and its scope, has no prediction.
    write(llm, letters, tokens=2, salt="unwritten", seed=2)
    again, steps = write(llm, tokens=5, salt="unwritten")
    assert (again, steps >= 5) == (letters[:5], True)


@pytest.mark.parametrize(
    ("prediction", "cause"),
    [
        ([1.5], "a text or a list of token ids"),
        (b"\0\0\0\0", "a text or a list of token ids"),
        ([-1], "not in the model's vocabulary"),
        ([1 << 40], "not in the model's vocabulary"),
        ([1] * 257, "257 tokens, and the limit is 256"),
        ({"content": "text"}, "must be an object of the form"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_prediction_is_refused(llm, prediction, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        write(llm, prediction)


@pytest.mark.slow
def test_the_rollouts_example(tiny_model):
    small = (f"--{name}={value}" for name, value in SMALL.items())
    command = [
        *(sys.executable, "examples/rollouts_vllm.py", "--model", tiny_model, *small),
        *("--kv-cache-memory-bytes", str(1 << 20), "--enforce-eager", "--enable-sleep-mode"),
        *("--prompt", " red", "--epochs=2", "--samples=1", "--max-tokens=16", "--temperature=0"),
    ]
    env = engine_environment(RIG_ENV | FORK | FLAGS)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    first, second, cleared = map(float, re.findall(r": ([\d.]+) tokens a step$", done.stdout, re.M))
    assert second > 2 * first
    assert cleared == pytest.approx(first, abs=0.1)
