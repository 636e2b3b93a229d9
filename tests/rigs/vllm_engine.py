"""vLLM's real engine on the CPU rig, in this process and stepped by hand."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from vllm import SamplingParams, TokensPrompt
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.worker.gpu import async_utils

from echodraft.plugin import readback
from tests.rigs.vllm import UNCHECKED, read_steps

GRAPHS = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
EAGER = {"enforce_eager": True}
# As on a GPU. The rig's default is to wait for the drafts, which costs a CPU nothing.
LAGGED = {"speculator_options": {"async_trim": "lagged"}}


class Engine:
    def __init__(self, engine, steps):
        self.engine, self._steps = engine, steps
        self.scheduler = engine.engine_core.engine_core.scheduler
        self.runner = engine.model_executor.driver_worker.worker.model_runner

    def add(self, name, prompt, max_tokens, cache_salt=None, **sampling):
        defaults = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
        parameters = SamplingParams(max_tokens=max_tokens, **defaults | sampling)
        salt = {"cache_salt": cache_salt} if cache_salt else {}
        self.engine.add_request(name, TokensPrompt(prompt_token_ids=prompt, **salt), parameters)

    def step(self):
        """The requests that finished, by name."""
        return {out.request_id: out.outputs[0] for out in self.engine.step() if out.finished}

    def finish(self):
        outputs = {}
        while self.engine.has_unfinished_requests():
            outputs |= self.step()
        return outputs

    def take_steps(self):
        """Those since the last call, as the rig's worker wrote them down."""
        steps = [json.loads(line) for line in self._steps.read_text().splitlines()]
        self._steps.unlink()
        return steps

    def start_up_steps(self):
        """Those of the self-check, and of our warm-up."""
        return read_steps(self._steps.parent, suffix=".start-up")


@contextlib.contextmanager
def started(model, speculative=None, env=None, **arguments):
    """With `speculative=False` it decodes plainly."""
    defaults = {
        "dtype": "float32",
        "enable_prefix_caching": False,
        "max_model_len": 256,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 8 << 20,
    }
    if speculative is not False:
        defaults["speculative_config"] = {"method": "echodraft", **(speculative or {})}
    with tempfile.TemporaryDirectory() as folder:
        rig = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "RIG_STEPS": folder} | UNCHECKED
        with (
            mock.patch.dict(os.environ, rig | (env or {})),
            mock.patch.object(readback, "make_event", readback.make_event),  # the rig's clock
            mock.patch.object(async_utils, "StepTimingEvents", async_utils.StepTimingEvents),
            mock.patch.dict("vllm.v1.attention.backends.registry._ATTN_OVERRIDES"),
        ):
            engine = LLMEngine.from_engine_args(EngineArgs(model=model, **defaults | arguments))
            try:
                yield Engine(engine, Path(folder, "0.jsonl"))
            finally:
                engine.engine_core.shutdown()
