"""vLLM's HTTP routes, `AsyncLLM` and output processor, in front of a scripted engine core."""

import asyncio
import copy
from itertools import count
from types import SimpleNamespace
from unittest import mock

import numpy as np
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.outputs import LogprobsLists

from tests.rigs.front_end import FrontEnd, logprob_of
from tests.rigs.vllm import SMALL, speculate

_TASKS = ("generate",)


class _ScriptedCore:
    """Stands in for the client of the engine core's process."""

    def __init__(self, front_end):
        self._front_end = front_end
        self._outputs = asyncio.Queue()
        self._running = {}
        self.resources = SimpleNamespace(engine_dead=False)

    async def get_supported_tasks_async(self):
        return _TASKS

    async def add_request_async(self, request):
        script = self._front_end.scripts.create_task(self._generate(request))
        self._running[request.request_id] = script

    async def abort_requests_async(self, request_ids):
        for request_id in request_ids:
            self._running.pop(request_id).cancel()

    async def get_output_async(self):
        return await self._outputs.get()

    def shutdown(self, timeout=None):
        pass

    async def _generate(self, request):
        script, params = self._front_end.script, request.sampling_params
        state = self._front_end.engine.output_processor.request_states[request.request_id]
        end, sent = min(len(script.token_ids), params.max_tokens), 0
        for step in script.steps(state.request_index):
            output = EngineCoreOutput(request.request_id, step[: end - sent])
            outputs = EngineCoreOutputs(outputs=[output])
            if params.logprobs is not None:
                _add_logprobs(outputs, sent, 1 + params.logprobs)
            sent += len(output.new_token_ids)
            if sent == end:
                is_whole = end == len(script.token_ids)
                output.finish_reason = FinishReason.STOP if is_whole else FinishReason.LENGTH
            self._outputs.put_nowait(outputs)
            if sent == end:
                return
            while not script.lags and (not self._outputs.empty() or state.queue.output):
                await asyncio.sleep(0)


def _add_logprobs(outputs, first_position, width):
    [output] = outputs.outputs
    token_ids = np.array([[token] * width for token in output.new_token_ids])
    positions = zip(count(first_position), token_ids)
    values = np.array([[logprob_of(position)] * width for position, _ in positions])
    ranks = np.ones(len(token_ids), int)
    if hasattr(outputs, "packed_logprobs"):
        outputs.packed_logprobs = LogprobsLists(token_ids, values, ranks, [0, len(ranks)])
    else:  # vLLM 0.35
        output.new_logprobs = LogprobsLists(token_ids, values, ranks)


class VLLMFrontEnd(FrontEnd):
    def __init__(self, model, *arguments):
        super().__init__()
        options = ("--max-model-len", "32768", "--enable-scale-out", "--disable-log-stats")
        command = ["--model", model, *SMALL, *options, *speculate(), *arguments]
        self._arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(command)
        self._config = AsyncEngineArgs.from_cli_args(self._arguments).create_engine_config()
        self._speculative_config = self._config.speculative_config
        core = _ScriptedCore(self)
        with mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
            self.engine = AsyncLLM(self._config, None, log_stats=False, log_requests=False)
        self.tokenizer = self.engine.renderer.tokenizer
        self.app = build_app(self._arguments, _TASKS, self._config.model_config)

    def configure(self, tool_parser=None, reasoning_parser=None, interval=1, model_type="llama"):
        """Make the routes' handlers anew, as a server with these options would."""
        arguments = copy.deepcopy(self._arguments)
        arguments.tool_call_parser = tool_parser
        arguments.enable_auto_tool_choice = tool_parser is not None
        arguments.structured_outputs_config.reasoning_parser = reasoning_parser or ""
        self._config.model_config.hf_config.model_type = model_type
        self._config.scheduler_config.stream_interval = interval
        self.engine.output_processor.stream_interval = interval
        self.loop.run_until_complete(init_app_state(self.engine, self.app.state, arguments, _TASKS))

    def speculate(self, ours):
        self._config.speculative_config = self._speculative_config if ours else None
