"""OpenAI's chat and completions requests, and the data set formats that differ only in names."""

import re
from typing import Any

from echodraft.plugin import prediction, request_limit
from echodraft.tools.logs.messages import openai_form
from echodraft.tools.logs.reprs import holds_messages
from echodraft.tools.logs.values import (
    as_number,
    decoded,
    first_of,
    is_ids,
    is_objects,
    present,
    renamed,
)

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt_token_ids", "prompt_ids", "input_ids", "prompt")
_OUTPUT_ID_KEYS = ("output_token_ids", "output_ids", "completion_token_ids", "completion_ids")
OUTPUT_KEYS = (*_OUTPUT_ID_KEYS, "completion", "output", "response", "choices")
ID_KEYS = (*PROMPT_KEYS[:-1], *_OUTPUT_ID_KEYS)
# These never hold plain text, so a string in one is JSON.
NESTED_KEYS = {*CHAT_KEYS, *ID_KEYS, "tools", "functions", "sampling_params", "extra_body"}

# What shapes an answer, in OpenAI's API and in the engines' extensions of it.
NUMBERS = {
    *("max_tokens", "max_completion_tokens", "min_tokens", "n", "seed", "top_logprobs"),
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
ENGINE_EXTRAS = "vllm_xargs", "custom_params"  # in which a request has a plugin's parameters
PARAMETERS = NUMBERS | {
    *("echo", "suffix", "logit_bias", "logprobs", "bad_words"),
    *("stop", "stop_token_ids", "stop_regex", "ignore_eos", "include_stop_str_in_output"),
    *("no_stop_trim", "skip_special_tokens", "allowed_token_ids", "thinking_token_budget"),
    *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "prediction"),
    *("response_format", "structured_outputs", "json_schema", "regex", "ebnf"),
    *("reasoning_effort", "chat_template_kwargs", "continue_final_message"),
    *("add_generation_prompt", "add_special_tokens"),
}
REQUEST_KEYS = {*CHAT_KEYS, *PROMPT_KEYS, *PARAMETERS, *ENGINE_EXTRAS}
REQUEST_KEYS |= {"model", "system", "cache_salt", "extra_body", "sampling_params"}

_EXPECTED = (
    'expected "messages", "conversations", "request" and "response", "prompt" and "completion", '
    'or "prompt_token_ids" and "output_token_ids"'
)
_LENGTH = re.compile(
    r"(num_)?(input|prompt|prefill|context|request)[ _]?(len|length|tokens|toks)", re.IGNORECASE
)
_LONGEST_LABEL = 40  # characters of a time, an id or a model's name


def unknown_form(fields: dict[str, Any]) -> ValueError:
    if empty := [key for key in (*CHAT_KEYS, *PROMPT_KEYS) if key in fields]:
        return ValueError(f'"{empty[0]}" is empty')
    if fields.get("input", "") is None and "instruction" not in fields:
        return ValueError('"input" is empty')
    found = ", ".join(f'"{key}"' for key in fields) or "no key"
    if any(map(_LENGTH.fullmatch, fields)) and not any(map(_may_hold_text, fields.values())):
        return ValueError(
            f"the record has lengths but no text: {found:.80}. Whether a draft is accepted "
            "depends on the words, so a log needs the text or the token ids of each request"
        )
    return ValueError(
        f"{_EXPECTED}; found {found:.80}. --request-field and --response-field name other fields"
    )


def _may_hold_text(value: Any) -> bool:
    value = decoded(value)
    if isinstance(value, str):
        return len(value) > _LONGEST_LABEL
    return isinstance(value, dict) or (isinstance(value, list) and not is_ids(value))


def name_of(request: dict[str, Any], body: dict[str, Any]) -> str:
    if "messages" in body:
        return "ShareGPT" if request.get("conversations") else "OpenAI Chat"
    return "token ids" if is_ids(body["prompt"]) else "OpenAI Completions"


def body_of(request: dict[str, Any]) -> dict[str, Any]:
    """It has "messages", a "prompt" or both, and every other field of the request."""
    fields = present(request | (request.get("extra_body") or {}))
    fields |= _sglang_parameters(fields.get("sampling_params") or {})
    messages, prompt = first_of(fields, CHAT_KEYS), first_of(fields, (*PROMPT_KEYS, "text"))
    if messages is None and prompt is None:
        raise unknown_form(request)
    moved = {*CHAT_KEYS, *PROMPT_KEYS, "text", "system", "extra_body", "sampling_params"}
    body = {k: as_number(v) if k in NUMBERS else v for k, v in fields.items() if k not in moved}
    if isinstance(body.get("tools"), str) and body.pop("tools").strip():
        raise ValueError('"tools" is not valid JSON, or is nested too deeply')

    if is_objects(inner := decoded(prompt)) and inner[0].keys() & {"role", "from"}:
        messages, prompt = messages or inner, None
    elif isinstance(prompt, str) and holds_messages(prompt):
        raise ValueError(f"the prompt holds messages, but not as JSON: {prompt!r:.60}")
    elif isinstance(prompt, list) and len(prompt) == 1 and not is_ids(prompt):
        [prompt] = prompt  # a batch of one
    if messages is None and "system" in fields and isinstance(prompt, str):
        messages, prompt = [{"role": "user", "content": prompt}], None
    if messages is not None:
        if not isinstance(messages, list):
            raise ValueError(f"the messages must be a list, got {messages!r:.40}")
        system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
        body["messages"] = system + [openai_form(message) for message in messages]
    return body | present({"prompt": prompt})


def _sglang_parameters(sampling: dict[str, Any]) -> dict[str, Any]:
    """Those of its own route, /generate."""
    names = {
        "max_new_tokens": "max_tokens",
        "min_new_tokens": "min_tokens",
        "sampling_seed": "seed",
    }
    fields = {k: v for k, v in present(renamed(sampling, **names)).items() if k in PARAMETERS}
    # The other custom parameters in a server's log may be the server's own.
    custom, keys = sampling.get("custom_params"), (prediction.KEY, request_limit.KEY)
    ours = present({key: custom.get(key) for key in keys}) if isinstance(custom, dict) else {}
    return fields | ({"custom_params": ours} if ours else {})


def from_stream(chunks: list[dict[str, Any]]) -> dict[str, Any]:
    """The response that a request would have had without `stream`."""
    deltas: dict[int, list[dict[str, Any]]] = {}
    for chunk in chunks:
        for choice in chunk.get("choices") or ():
            deltas.setdefault(choice.get("index") or 0, []).append(choice.get("delta") or choice)
    return {"choices": [_choice(deltas[index]) for index in sorted(deltas)]}


def _choice(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    def joined(parts: list[dict[str, Any]], *keys: str) -> str:
        return "".join(first_of(part, keys) or "" for part in parts)

    if any("text" in delta for delta in deltas):
        return {"text": joined(deltas, "text")}
    pieces: dict[int, list[dict[str, Any]]] = {}
    for delta in deltas:
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []
        for call in delta.get("tool_calls") or legacy:
            piece = {"id": call.get("id"), **(call.get("function") or {})}
            pieces.setdefault(call.get("index") or 0, []).append(piece)
    calls = [
        {
            "id": parts[0]["id"],
            "function": {
                "name": next((part["name"] for part in parts if part.get("name")), None),
                "arguments": joined(parts, "arguments"),
            },
        }
        for parts in pieces.values()
    ]
    message = {
        "role": "assistant",
        "content": joined(deltas, "content") + joined(deltas, "refusal"),
        "reasoning_content": joined(deltas, "reasoning_content", "reasoning"),
        "tool_calls": calls,
    }
    return {"message": message}
