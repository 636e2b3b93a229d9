"""One made-up exchange, with a tool call and reasoning, as each API and each logger writes it."""

import json

SYSTEM, QUESTION, THOUGHT = "You mind a lighthouse.", "Is the lamp lit?", "The sensor said so."
RESULT, ANSWER = "lamp: on", "Yes, the lamp is lit.\u2028Say\ndata: [DONE], café."
ARGUMENTS = {"part": "lamp"}
SCHEMA = {"type": "object", "properties": {"part": {"type": "string"}}}
FUNCTION = {"name": "inspect", "description": "Look at a part.", "parameters": SCHEMA}
SAMPLING = {"temperature": 0.7, "max_tokens": 5}
PIECES = [ANSWER[at : at + 7] for at in range(0, len(ANSWER), 7)]


def _call(call_id):
    function = {"name": "inspect", "arguments": json.dumps(ARGUMENTS)}
    return {"id": call_id, "type": "function", "function": function}


def sse(events, end="data: [DONE]\n\n"):
    named = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    data = (f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    return "".join(map(str.__add__, named, data)) + end


# OpenAI Chat

MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_call("c1")]},
    {"role": "tool", "content": RESULT, "tool_call_id": "c1"},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
REQUEST = {"model": "m", "messages": MESSAGES, "tools": TOOLS, **SAMPLING}
MESSAGE = {
    "role": "assistant",
    "content": ANSWER,
    "reasoning_content": THOUGHT,
    "tool_calls": [_call("c2")],
}
RESPONSE = {"object": "chat.completion", "choices": [{"index": 0, "message": MESSAGE}]}
PAIR = {"request": REQUEST, "response": RESPONSE}
CHUNKS = [
    {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta}]}
    for delta in (
        {"role": "assistant", "content": None},
        {"reasoning_content": THOUGHT},
        *({"content": piece} for piece in PIECES),
        {"tool_calls": [{"index": 0, "id": "c2", "function": {"name": "inspect"}}]},
        *({"tool_calls": [{"index": 0, "function": {"arguments": c}}]} for c in '{"part": "lamp"}'),
        {},
    )
] + [{"object": "chat.completion.chunk", "choices": [], "usage": {"completion_tokens": 9}}]

# OpenAI Responses


def _function_call(call_id):
    return {"type": "function_call", "call_id": call_id, **_call(call_id)["function"]}


RESPONSES_REQUEST = {
    "model": "m",
    "instructions": SYSTEM,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        _function_call("c1"),
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "temperature": 0.7,
    "max_output_tokens": 5,
}
ITEMS = [
    {"type": "reasoning", "id": "r", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
    _function_call("c2"),
]
RESPONSES_RESPONSE = {"object": "response", "status": "completed", "error": None, "output": ITEMS}
RESPONSES_EVENTS = [
    {"type": "response.created", "response": {"object": "response", "output": []}},
    *({"type": "response.output_text.delta", "delta": piece} for piece in PIECES),
    *({"type": "response.output_item.done", "item": item} for item in ITEMS),
    {"type": "response.completed", "response": RESPONSES_RESPONSE},
]

# Anthropic Messages


def _tool_use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "inspect", "input": ARGUMENTS}


def _block_events(index, block, kind, key, pieces):
    yield {"type": "content_block_start", "index": index, "content_block": block}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: piece}}
    yield {"type": "content_block_stop", "index": index}


_TOOL_RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": RESULT}
ANTHROPIC_REQUEST = {
    "model": "m",
    "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [_tool_use("c1")]},
        {"role": "user", "content": [_TOOL_RESULT]},
    ],
    "tools": [{"name": "inspect", "description": "Look at a part.", "input_schema": SCHEMA}],
    **SAMPLING,
}
_THINKING, _TEXT = {"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}
ANTHROPIC_RESPONSE = {
    "type": "message",
    "role": "assistant",
    "content": [_THINKING, _TEXT, _tool_use("c2")],
    "stop_reason": "tool_use",
}
ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": {"type": "message", "role": "assistant", "content": []}},
    *_block_events(0, _THINKING | {"thinking": ""}, "thinking_delta", "thinking", [THOUGHT]),
    {"type": "ping"},
    *_block_events(1, _TEXT | {"text": ""}, "text_delta", "text", PIECES),
    *_block_events(
        2, _tool_use("c2") | {"input": {}}, "input_json_delta", "partial_json", '{"part": "lamp"}'
    ),
    {"type": "message_stop"},
]

# OpenTelemetry


def _text_part(text, kind="text"):
    return {"type": kind, "content": text}


def _call_part(call_id):
    return {"type": "tool_call", "id": call_id, "name": "inspect", "arguments": ARGUMENTS}


def _any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": _key_values(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(_any_value, value)]}}
    if isinstance(value, int):
        return {"intValue": str(value)}
    return {"stringValue" if isinstance(value, str) else "doubleValue": value}


def _key_values(fields):
    return [{"key": key, "value": _any_value(value)} for key, value in fields.items()]


def otlp(*attributes, levels=("resourceSpans", "scopeSpans", "spans")):
    spans = [{"spanId": f"{n}", "attributes": _key_values(a)} for n, a in enumerate(attributes)]
    return {levels[0]: [{levels[1]: [{levels[2]: spans}]}]}


_PARAMETERS = {f"gen_ai.request.{key}": value for key, value in (SAMPLING | {"model": "m"}).items()}
GEN_AI = _PARAMETERS | {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": [_text_part(SYSTEM)],
    "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    "gen_ai.input.messages": [
        {"role": "user", "parts": [_text_part(QUESTION)]},
        {"role": "assistant", "parts": [_call_part("c1")]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": RESULT}]},
    ],
    "gen_ai.output.messages": [
        {
            "role": "assistant",
            "parts": [_text_part(THOUGHT, "reasoning"), _text_part(ANSWER), _call_part("c2")],
            "finish_reason": "tool_call",
        }
    ],
}
_AS_STRINGS = {k: json.dumps(v) if isinstance(v, list) else v for k, v in GEN_AI.items()}
_AGENT = GEN_AI | {"gen_ai.operation.name": "invoke_agent"}
_EVENTS = otlp(GEN_AI, levels=("resourceLogs", "scopeLogs", "logRecords"))


def numbered(prefix, messages):
    for index, message in enumerate(messages):
        for key, value in message.items():
            if key == "tool_calls":
                calls = [{"id": call["id"], **call["function"]} for call in value]
                yield from numbered(f"{prefix}.{index}.{key}", calls)
            else:
                yield f"{prefix}.{index}.{key}", json.dumps(value) if key == "parameters" else value


_NUMBERED = _PARAMETERS | {
    **dict(numbered("gen_ai.prompt", MESSAGES)),
    **dict(numbered("gen_ai.completion", [MESSAGE])),
    **dict(numbered("llm.request.functions", [FUNCTION])),
}

# Gateways

LITELLM = {
    "id": "1",
    "call_type": "acompletion",
    "status": "success",
    "cache_hit": False,
    "model": "m",
    "messages": MESSAGES,
    "response": RESPONSE,
    "model_parameters": SAMPLING | {"tools": TOOLS},
    "metadata": {"user_api_key_alias": "keepers"},
}
_SPEND_LOG = {"call_type": "acompletion", "cache_hit": "False", "messages": "{}"} | {
    "proxy_server_request": json.dumps(REQUEST | {"metadata": {"headers": {}}}),
    "response": json.dumps(RESPONSE),
}
LANGFUSE = {
    "id": "o1",
    "trace_id": "t1",
    "type": "GENERATION",
    "start_time": "2025-01-01 00:00:00.000000",
    "provided_model_name": "m",
    "input": json.dumps({"messages": MESSAGES, "tools": TOOLS}),
    "output": json.dumps(MESSAGE),
    "model_parameters": json.dumps(
        {"temperature": "0.7", "max_tokens": 5, "max_completion_tokens": "inf"}
    ),
}
_LANGFUSE_SPAN = LANGFUSE | {"id": "o0", "type": "SPAN"}
_LANGFUSE_API = {"id": "o1", "traceId": "t1", "type": "GENERATION", "model": "m"} | {
    "input": {"messages": MESSAGES, "tools": TOOLS},
    "output": MESSAGE,
    "modelParameters": SAMPLING,
}
_LANGCHAIN_CALL = {"name": "inspect", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}
_LANGCHAIN = [
    *MESSAGES[:2],
    MESSAGES[2] | {"tool_calls": [_LANGCHAIN_CALL]},
    MESSAGES[3],
    {"role": "tool", "content": TOOLS[0]},
]


def _pair(request, response):
    return [{"request": request, "response": response}]


def _in_packets(text):
    return [text[at : at + 50] for at in range(0, len(text), 50)]


_CHAT, _RESPONSES, _ANTHROPIC = "OpenAI Chat", "OpenAI Responses", "Anthropic Messages"
_OTEL = "OpenTelemetry (GenAI attributes)"
_BATCH_INPUT = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST}
_BATCH_OUTPUT = {
    "custom_id": "a",
    "response": {"status_code": 200, "body": RESPONSE},
    "error": None,
}

# Each log's records, and the form that it must be reported as.
LOGS = {
    "pair": ([PAIR], _CHAT),
    "response as a string": ([REQUEST | {"response": json.dumps(RESPONSE)}], _CHAT),
    "response encoded twice": (_pair(REQUEST, json.dumps(json.dumps(RESPONSE))), _CHAT),
    "response as the output": ([REQUEST | {"output": json.dumps(RESPONSE), "ms": 9}], _CHAT),
    "SSE": (_pair(REQUEST, sse(CHUNKS)), _CHAT),
    "SSE as the completion": ([REQUEST | {"completion": sse(CHUNKS)}], _CHAT),
    "SSE with CRLF and comments": (
        _pair(REQUEST, {"body": ": ping\r\n\r\n" + sse(CHUNKS).replace("\n", "\r\n")}),
        _CHAT,
    ),
    "SSE with no blank lines": (_pair(REQUEST, sse(CHUNKS).replace("\n\n", "\n")), _CHAT),
    "SSE lines": (_pair(REQUEST, sse(CHUNKS).split("\n")), _CHAT),
    "SSE packets": (_pair(REQUEST, _in_packets(sse(CHUNKS))), _CHAT),
    "chunks": (_pair(REQUEST, CHUNKS), _CHAT),
    "chunks in a string": (_pair(REQUEST, json.dumps(CHUNKS)), _CHAT),
    "chunks as strings": (_pair(REQUEST, [*map(json.dumps, CHUNKS), "[DONE]"]), _CHAT),
    "chunks as lines": (_pair(REQUEST, "\n".join(map(json.dumps, CHUNKS))), _CHAT),
    "Responses": (_pair(RESPONSES_REQUEST, RESPONSES_RESPONSE), _RESPONSES),
    "Responses, flat": ([RESPONSES_REQUEST | {"output": ITEMS}], _RESPONSES),
    "Responses, SSE": (_pair(RESPONSES_REQUEST, sse(RESPONSES_EVENTS, "")), _RESPONSES),
    "Responses, no last event": (_pair(RESPONSES_REQUEST, RESPONSES_EVENTS[:-1]), _RESPONSES),
    "Anthropic": (_pair(ANTHROPIC_REQUEST, ANTHROPIC_RESPONSE), _ANTHROPIC),
    "Anthropic, strings": (
        _pair(json.dumps(ANTHROPIC_REQUEST | {"system": SYSTEM}), json.dumps(ANTHROPIC_RESPONSE)),
        _ANTHROPIC,
    ),
    "Anthropic, SSE": (_pair(ANTHROPIC_REQUEST, sse(ANTHROPIC_EVENTS, "")), _ANTHROPIC),
    "Anthropic, chunks": (_pair(ANTHROPIC_REQUEST, ANTHROPIC_EVENTS), _ANTHROPIC),
    "batch": ([_BATCH_INPUT, _BATCH_OUTPUT], f"batch ({_CHAT})"),
    "batch, output first": ([_BATCH_OUTPUT, _BATCH_INPUT], f"batch ({_CHAT})"),
    "batch, Anthropic": (
        [
            {"custom_id": "a", "params": ANTHROPIC_REQUEST},
            {"custom_id": "a", "result": {"type": "succeeded", "message": ANTHROPIC_RESPONSE}},
        ],
        f"batch ({_ANTHROPIC})",
    ),
    "LiteLLM": (
        [LITELLM, LITELLM | {"cache_hit": True}, LITELLM | {"call_type": "aembedding"}],
        f"LiteLLM ({_CHAT})",
    ),
    "LiteLLM, spend log": ([_SPEND_LOG], f"LiteLLM ({_CHAT})"),
    "Langfuse": (
        [_LANGFUSE_SPAN, LANGFUSE, LANGFUSE, {"id": "t1", "bookmarked": False, "input": "Hi"}],
        f"Langfuse ({_CHAT})",
    ),
    "Langfuse, API": ([{"data": [_LANGFUSE_API], "meta": {"page": 1}}], f"Langfuse ({_CHAT})"),
    "Langfuse, LangChain": ([_LANGFUSE_API | {"input": _LANGCHAIN}], f"Langfuse ({_CHAT})"),
    "Langfuse, Responses": (
        [LANGFUSE | {"input": json.dumps(RESPONSES_REQUEST), "output": json.dumps(ITEMS)}],
        f"Langfuse ({_RESPONSES})",
    ),
    "OTLP spans": ([otlp(_AGENT, _AS_STRINGS, {"http.route": "/"})], _OTEL),
    "OTLP span and event": ([otlp(_AS_STRINGS), _EVENTS], _OTEL),
    "OTel console": ([{"context": {"span_id": "0x1"}, "attributes": _AS_STRINGS}], _OTEL),
    "OpenLLMetry": ([otlp(_NUMBERED)], _OTEL),
}
