"""Replay the streams that SGLang's parsers read, as `echodraft.plugin.streams` describes.

Plain SGLang makes a delta in three processes: the scheduler decides when to send, the detokenizer
makes the text, and the tokenizer manager adds it to the stream. The replay runs in the last of
them, and borrows the code of the other two.
"""

from array import array
from collections.abc import AsyncIterator, Callable, Sized
from contextlib import aclosing
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, cast

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.managers.incremental_detokenize import (
    PROMPT_TAIL_LEN,
    DetokenizeHeader,
    DetokenizeStateTable,
)
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.req import Req
from sglang.srt.managers.tokenizer_manager import (
    _INCREMENTAL_STREAMING_META_INFO_KEYS,
    TokenizerManager,
)
from sglang.srt.parser.response_template import tool_close_token_ids
from sglang.srt.runtime_context import get_serving, get_spec
from sglang.srt.sampling.sampling_params import SamplingParams
from typing_extensions import override

from echodraft.plugin.hooks import hook
from echodraft.plugin.sglang.config.algorithms import is_ours
from echodraft.plugin.streams import Delta, Replay, rerouted

# The sampling parameters that decide a stream's deltas.
_STREAM_PARAMS = (
    *("stop", "stop_regex", "no_stop_trim", "stream_interval"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
# Enough of a prompt's text to hold the tokens that the detokenizer takes as context.
_PROMPT_TAIL_CHARACTERS = 256


@hook(
    "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat._generate_chat_stream",
    flag="ECHODRAFT_DRAFTER",
    retired_by="handing the parsers one token at a time",
)
def stream_chat(
    original: Callable[..., object],
    handler: OpenAIServingChat,
    inputs: GenerateReqInput,
    request: ChatCompletionRequest,
    *args: Any,
    **kwargs: Any,
) -> object:
    """Tool and reasoning parsers lose text and calls when a delta has several tokens.

    Anthropic's route reads this stream too.
    """
    is_parsed = (
        (handler.reasoning_parser and request.separate_reasoning)
        or handler._tool_call_parsing_active(request)
        or handler.encoding_adapter
    )
    return original(replaying(handler, bool(is_parsed)), inputs, request, *args, **kwargs)


def replaying(handler: OpenAIServingChat, is_parsed: bool) -> object:
    manager = handler.tokenizer_manager
    if not is_parsed or manager.tokenizer is None or not is_ours(get_spec().speculative_algorithm):
        return handler
    return rerouted(handler, "tokenizer_manager", generate_request=partial(_generate, manager))


def _generate(
    manager: TokenizerManager, inputs: GenerateReqInput, *args: Any, **kwargs: Any
) -> Any:
    outputs = manager.generate_request(inputs, *args, **kwargs)
    return _replay(outputs, manager, inputs) if inputs.stream else outputs


async def _replay(
    outputs: Any, manager: TokenizerManager, inputs: GenerateReqInput
) -> AsyncIterator[dict[str, Any]]:
    # SGLang rewrites `inputs` as it sends the request, and drops the prompt.
    prompt_tail = _prompt_tail(inputs, manager.tokenizer)
    given = (manager.preferred_sampling_params or {}) | cast(dict[str, Any], inputs.sampling_params)
    choices: dict[int, _Choice] = {}
    params = None
    async with aclosing(outputs):
        async for output in outputs:
            params = params or _stream_params(given, manager.tokenizer)  # SGLang has checked them
            if (index := output.get("index", 0)) not in choices:
                choices[index] = _Choice(manager, params, prompt_tail)
            choice = choices[index]
            async for delta in choice.split_output(output):
                yield choice.output_of(delta, output)


def _stream_params(given: dict[str, Any], tokenizer: Any) -> SamplingParams:
    params = SamplingParams(**{name: given[name] for name in _STREAM_PARAMS if name in given})
    params.normalize(tokenizer)
    # A pattern widens the window in which the scheduler looks for the start of a stop string. A
    # token has at least one byte, so a window wider than this would find nothing more.
    longest = max((len(stop.encode(errors="replace")) for stop in params.stop_strs), default=0)
    params.stop_regex_max_len = min(params.stop_regex_max_len, longest)
    return params


def _prompt_tail(inputs: GenerateReqInput, tokenizer: Any) -> list[int]:
    token_ids = cast(list[int], inputs.input_ids) or tokenizer.encode(
        inputs.text[-_PROMPT_TAIL_CHARACTERS:], add_special_tokens=False
    )
    return list(token_ids[-PROMPT_TAIL_LEN:])


class _Detokenizer(DetokenizerManager):
    """SGLang's detokenizer for one choice, without the sockets and threads of its process."""

    def __init__(self, tokenizer: Any, params: SamplingParams, prompt_tail: list[int]) -> None:
        serving = get_serving()
        self.tokenizer = tokenizer
        self.disable_tokenizer_batch_decode = serving.disable_tokenizer_batch_decode
        self.is_tool_call_parser_gpt_oss = serving.tool_call_parser == "gpt-oss"
        self.tool_close_token_ids = tool_close_token_ids(serving.tool_call_parser, tokenizer)
        self.detokenize_state_table = DetokenizeStateTable(capacity=1)
        header = DetokenizeHeader(
            prompt_tail_ids=array("q", prompt_tail),
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
            no_stop_trim=params.no_stop_trim,
            http_worker_ipc=None,
        )
        self._vocab_size = _vocab_size(tokenizer)
        self._state = self.detokenize_state_table.start(
            rid="", header=header, vocab_size=self._vocab_size
        )

    def next_text(self, token_ids: list[int], finish: Any) -> str:
        self._state.append_row(
            rid="",
            output_ids=token_ids,
            completion_tokens=self._state.num_received_ids + len(token_ids),
            is_beam=False,
            vocab_size=self._vocab_size,
        )
        row: Any = SimpleNamespace(rids=[""], finished_reasons=[finish])
        return str(self._decode_batch_token_id_output(row, [self._state])[0])


@cache
def _vocab_size(tokenizer: Any) -> int | None:
    """The detokenizer reads a larger id as 0. Counting a vocabulary can take milliseconds."""
    return (
        len(tokenizer) if isinstance(tokenizer, Sized) else getattr(tokenizer, "vocab_size", None)
    )


class _StopWatcher(Req):
    """As much of the scheduler's request as tells whether a stop string may have begun."""

    def __init__(self, tokenizer: Any, params: SamplingParams, output_ids: Any) -> None:
        self.tokenizer, self.sampling_params, self.output_ids = tokenizer, params, output_ids


class _Choice(Replay):
    def __init__(
        self, manager: TokenizerManager, params: SamplingParams, prompt_tail: list[int]
    ) -> None:
        super().__init__(params.stream_interval or get_serving().stream_interval)
        if params.stop_str_max_len > self.tokens_per_turn:
            self.tokens_per_turn = 1  # SGLang's search is quadratic in a stop string's length
        self._detokenizer = _Detokenizer(manager.tokenizer, params, prompt_tail)
        self._stops = _StopWatcher(manager.tokenizer, params, self.token_ids)
        self._is_incremental = manager.incremental_streaming_output
        self._text = ""

    @override
    def detokenize(self, token_ids: list[int], finish: Any) -> str:
        return self._detokenizer.next_text(token_ids, finish)

    @override
    def holds_back(self) -> bool:
        return bool(self._stops.check_match_stop_str_prefix())

    def split_output(self, output: dict[str, Any]) -> AsyncIterator[Delta]:
        meta, seen = output["meta_info"], len(self.token_ids)
        # The count decides what is new: a cumulative output shares a list that goes on growing,
        # and an incremental one repeats a token when it is aborted.
        total = meta["completion_tokens"]
        if not self._is_incremental:
            return self.split(output["output_ids"][seen:total], {}, meta["finish_reason"])
        per_token = {key: meta[key] for key in _INCREMENTAL_STREAMING_META_INFO_KEYS if key in meta}
        return self.split(output["output_ids"][: total - seen], per_token, meta["finish_reason"])

    def output_of(self, delta: Delta, output: dict[str, Any]) -> dict[str, Any]:
        """What the tokenizer manager would yield for a delta that came from its `output`."""
        meta, total = output["meta_info"] | delta.per_token, len(self.token_ids)
        if not delta.is_last:
            meta |= {"finish_reason": None, "completion_tokens": total}
            # The counts of reasoning tokens and of logprobs both run from the first token.
            for key in meta.keys() & {"reasoning_tokens", "output_token_logprobs_length"}:
                meta[key] = min(meta[key], total)
        if self._is_incremental:
            return output | {"text": delta.text, "output_ids": delta.token_ids, "meta_info": meta}
        self._text += delta.text
        return output | {"text": self._text, "output_ids": self.token_ids, "meta_info": meta}
