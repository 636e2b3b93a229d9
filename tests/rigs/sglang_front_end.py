"""SGLang's HTTP routes, tokenizer manager, detokenizer and output streamer, with no model."""

import asyncio
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import count
from types import SimpleNamespace

from sglang.srt.entrypoints import http_server
from sglang.srt.entrypoints.anthropic.serving import AnthropicServing
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.io_struct import AbortReq, TokenizedGenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.parser.response_template import tool_close_token_ids
from sglang.srt.parser.template_manager import TemplateManager
from sglang.srt.runtime_context import get_context, get_parallel, publish
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from echodraft.plugin.sglang.selection import prepare_front_end
from tests.rigs.front_end import FrontEnd, logprob_of
from tests.rigs.server import free_port


class _Detokenizer(DetokenizerManager):
    def init_ipc_channels(self, *_):
        pass


class _Manager(TokenizerManager):
    """What it would send to the scheduler goes to `generate`."""

    def auto_create_handle_loop(self):
        pass

    def create_abort_task(self, _request):
        """It sleeps for two seconds after each response, and a client in process waits for it."""

    def _dispatch_to_scheduler(self, message):
        if isinstance(message, TokenizedGenerateReqInput):
            self.generate(message)
        sent = asyncio.get_running_loop().create_future()
        sent.set_result(None)
        return sent


class _Chat(OpenAIServingChat):
    def _resolve_chat_encoding_spec(self):
        """DeepSeek-V4's encoder needs its own package and vocabulary. Without them, the parsers
        of that name read the text."""
        spec = super()._resolve_chat_encoding_spec()
        return None if spec in ("dsv4", "dsv41") else spec


class SGLangFrontEnd(FrontEnd):
    """It publishes its configuration for the whole process, until it is closed."""

    is_incremental = False

    def __init__(self, model):
        super().__init__()
        self._restore = ExitStack()
        self._restore.enter_context(get_context().override_server_args())
        self._arguments = ServerArgs(
            model_path=model,
            served_model_name="rig",
            device="cpu",
            attention_backend="torch_native",
            host="127.0.0.1",
            port=free_port(),
        )
        self._arguments.resolve_once()
        publish(self._arguments, role="tokenizer")
        self._restore.enter_context(get_parallel().override(dp_rank=None, attn_tp_rank=0))
        prepare_front_end()
        ports = PortArgs.init_new(self._arguments)
        self.manager = _Manager(self._arguments, ports)
        context_length = self.manager.model_config.context_len
        self.manager.max_req_len = self.manager.max_req_input_len = context_length
        self.manager.generate = lambda message: self.scripts.create_task(self._generate(message))
        self._choices = count()
        self._detokenizer = _Detokenizer(self._arguments, ports)
        self._own_tokenizer = self.manager.tokenizer
        self._templates = TemplateManager()
        self._templates.initialize_templates(tokenizer_manager=self.manager, model_path=model)
        self.app = http_server.app

    def close(self):
        super().close()
        self._restore.close()

    def configure(
        self,
        tool_parser=None,
        reasoning_parser=None,
        interval=1,
        model_type="llama",
        architecture="LlamaForCausalLM",
        tokenizer=None,
    ):
        """Make the routes' handlers anew, as a server with these options would."""
        get_context().override(
            "test",
            tool_call_parser=tool_parser,
            reasoning_parser=reasoning_parser,
            stream_interval=interval,
            incremental_streaming_output=self.is_incremental,
        )
        manager, detokenizer, state = self.manager, self._detokenizer, self.app.state
        self.tokenizer = manager.tokenizer = tokenizer or self._own_tokenizer
        manager.incremental_streaming_output = self.is_incremental
        manager.model_config.hf_config.model_type = model_type
        manager.model_config.hf_config.architectures = [architecture]
        detokenizer.tokenizer, detokenizer.vocab_size = self.tokenizer, len(self.tokenizer)
        detokenizer.is_tool_call_parser_gpt_oss = tool_parser == "gpt-oss"
        detokenizer.tool_close_token_ids = tool_close_token_ids(tool_parser, self.tokenizer)
        state.openai_serving_chat = _Chat(manager, self._templates)
        state.openai_serving_completion = OpenAIServingCompletion(manager, self._templates)
        state.anthropic_serving = AnthropicServing(state.openai_serving_chat)
        if find_spec("openai_harmony"):
            from sglang.srt.entrypoints.openai.serving_responses import OpenAIServingResponses

            responses = type("Responses", (_Chat, OpenAIServingResponses), {})
            state.openai_serving_responses = responses(manager, self._templates)

    def speculate(self, ours):
        get_context().override("test", speculative_algorithm="NGRAM" if ours else None)

    async def _generate(self, message):
        script, state = self.script, self.manager.rid_to_state[message.rid]
        if message.sampling_params.max_new_tokens is None:
            message.sampling_params.max_new_tokens = self.manager.max_req_len
        req = Req(
            message.rid,
            "",
            message.input_ids,
            message.sampling_params,
            return_logprob=message.return_logprob,
            top_logprobs_num=message.top_logprobs_num,
            stream=message.stream,
            eos_token_ids=set() if script.is_aborted else {script.token_ids[-1]},
            vocab_size=self.manager.model_config.vocab_size,
        )
        req.tokenizer, batches = self.tokenizer, []
        streamer = SchedulerOutputStreamer(
            send_to_detokenizer=SimpleNamespace(send_output=batches.append),
            tree_cache=None,
            server_args=self._arguments,
            is_generation=True,
            spec_algorithm=SpeculativeAlgorithm.NGRAM,
            skip_tokenizer_init=False,
            enable_hicache_storage=lambda: False,
        )
        for step in script.steps(choice=next(self._choices) % 3):
            for token in step:
                if not req.finished():
                    _commit(req, token)
            streamer.stream_output([req], req.return_logprob)
            while batches:
                texts = self._detokenizer.handle_batch_token_id_out(batches.pop())
                await self.manager._handle_batch_output(texts)
            if req.finished():
                return
            while not script.lags and state.out_list:
                await asyncio.sleep(0)
        self.manager._handle_abort_req(AbortReq(rid=req.rid))


def _commit(req, token):
    if req.return_logprob:
        logprob, width = logprob_of(len(req.output_ids)), req.logprob.top_logprobs_num
        req.logprob.output_token_logprobs_val.append(logprob)
        req.logprob.output_token_logprobs_idx.append(token)
        req.logprob.output_top_logprobs_val.append([logprob] * width)
        req.logprob.output_top_logprobs_idx.append([token] * width)
    req.output_ids.append(token)
    req.update_reasoning_tokens(token, req.tokenizer.encode("</think>"))
    req.update_finish_state()
