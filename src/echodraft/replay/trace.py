"""Read recorded conversations and turn them into requests."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

Encoder = Callable[[str], list[int]]


class TraceError(ValueError):
    """The trace or its tokenizer cannot be read. The message names the cause."""


class Turn(NamedTuple):
    """One request: an assistant message, and the conversation before it."""

    prompt: NDArray[np.int32]
    output: list[int]


def load_encoder(name: str) -> Encoder:
    """The tokenizer of a Hugging Face model, a model folder or a `tokenizer.json` file."""
    from tokenizers import Tokenizer

    path = Path(name)
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises no narrower type
        raise TraceError(f"cannot load the tokenizer {name!r}: {error}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def read_turns(path: Path, encode: Encoder) -> Iterator[Turn]:
    """Stream the assistant turns of a JSON Lines file of `{"messages": [...]}`, in ChatML."""
    for number, line in _lines(path):
        try:
            messages = [_render(message) for message in _messages(line)]
        except ValueError as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
        tokens: list[int] = []
        for role, text in messages:
            tokens += encode(f"<|im_start|>{role}\n")
            body = encode(f"{text}<|im_end|>")
            if role == "assistant":
                yield Turn(np.array(tokens, np.int32), body)
            tokens += body + encode("\n")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines that are not blank. Compression and encoding are told by content."""
    try:
        with path.open("rb") as file:
            stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(stream, encoding="utf-16" if wide else "utf-8-sig")
            yield from ((number, line) for number, line in enumerate(text, 1) if line.strip())
    except UnicodeError as error:
        raise TraceError(f"{path} is not UTF-8 or UTF-16 text: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _messages(line: str) -> list[Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"expected one JSON object a line ({error.msg}, column {error.colno})"
        ) from None
    messages = record.get("messages") if isinstance(record, dict) else None
    if not isinstance(messages, list):
        raise ValueError('expected an object with a "messages" list')
    return messages


def _render(message: Any) -> tuple[str, str]:
    """A message's role and its text, tool calls included."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError('a message has no "role"')
    text = _content(message.get("content"))
    try:
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            text += f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    except (KeyError, TypeError):
        raise ValueError('a tool call needs a "function" with a "name" and "arguments"') from None
    text.encode()  # JSON can hold half a surrogate pair, which no tokenizer takes
    return message["role"], text


def _content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(_content(part.get("text")) for part in content)
    raise ValueError(f'"content" must be a string or a list of parts, got {content!r:.40}')
