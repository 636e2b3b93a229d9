"""Tell which of an exchange's text was prompt, and which the model generated."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from echodraft.plugin.prediction import CHAT_FIELD, parameter_in
from echodraft.plugin.request_limit import limit_in
from echodraft.tools.logs import apis
from echodraft.tools.logs.apis.openai import ENGINE_EXTRAS
from echodraft.tools.logs.chat import Chat
from echodraft.tools.logs.messages import Message, read_messages
from echodraft.tools.logs.reader import Exchange
from echodraft.tools.logs.report import Report
from echodraft.tools.logs.reprs import check_is_no_object
from echodraft.tools.logs.values import NO_RESPONSE, check_is_whole, decoded, is_ids

Text = str | list[int]


class Completion(NamedTuple):
    """One request that goes through no chat template."""

    prompt: Text
    output: Text


def generated(exchange: Exchange, report: Report) -> Iterator[Chat | Completion]:
    """Raises `ValueError`. No answer yields nothing."""
    pair, body, history, _ = exchange
    if pair.response is NO_RESPONSE:
        if history is None:
            raise ValueError('the prompt has no "completion" or "output_token_ids"')
        for message in history:
            if message.role == "assistant":
                check_is_no_object(message.content)
        yield Chat(history, 0, _tools(body))
        return
    for answer in apis.read_answers(pair.response, report):
        if history is None or (is_ids(answer) and "prompt" in body):
            yield _completion(body, answer)
        elif is_ids(answer):
            raise ValueError("the answer is token ids, but the prompt is messages")
        else:
            messages = [Message("assistant", answer)] if isinstance(answer, str) else None
            yield _chat(body, history, messages or read_messages(answer))


def prediction_in(body: dict[str, Any]) -> Any:
    """OpenAI's object, or echodraft's parameter among an engine's extra ones, or `None`."""
    for holder in ENGINE_EXTRAS:
        if (given := parameter_in(decoded(body.get(holder)))) is not None:
            return given
    # A data set's column of this name holds another model's answer, and is no such object.
    field = decoded(body.get(CHAT_FIELD))
    return field if isinstance(field, dict) else None


def max_draft_in(body: dict[str, Any]) -> int:
    """The request's own limit on its drafts."""
    return min(limit_in(decoded(body.get(holder))) for holder in ENGINE_EXTRAS)


def _completion(body: dict[str, Any], answer: Any) -> Completion:
    prompt, output = _text(body["prompt"]), _text(answer)
    if body.get("echo") and isinstance(output, str):
        if not isinstance(prompt, str):
            raise ValueError('with "echo", the answer cannot be told from a prompt of token ids')
        output = output.removeprefix(prompt)
    return Completion(prompt, output)


def _chat(body: dict[str, Any], history: list[Message], answer: list[Message]) -> Chat:
    """A pair's earlier answers have records of their own, so only this one counts."""
    if len(answer) > len(history) and answer[: len(history)] == history:
        answer = answer[len(history) :]  # agent frameworks return the whole conversation
    for message in answer:
        check_is_whole(message.content)
    prefill = ""
    if body.get("continue_final_message") and history and history[-1].role == "assistant":
        history, prefill = history[:-1], history[-1].content
        answer = [answer[0]._replace(content=prefill + answer[0].content), *answer[1:]]
    return Chat(history + answer, len(history), _tools(body), prefill)


def _tools(body: dict[str, Any]) -> Any:
    functions = [{"type": "function", "function": each} for each in body.get("functions") or ()]
    return body.get("tools") or functions or None


def _text(value: Any) -> Text:
    if isinstance(value, str):
        check_is_whole(value)
        return value
    if not is_ids(value):
        raise ValueError(f"expected a string or a list of token ids, got {value!r:.40}")
    if value and not -(1 << 31) < min(value) <= max(value) < 1 << 31:
        raise ValueError("a token id does not fit in 32 bits")
    return value
