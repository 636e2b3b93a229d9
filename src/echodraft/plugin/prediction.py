"""Check a request's prediction and turn it into token ids, in the same way on both engines.

A prediction is either OpenAI's `prediction` field of a chat, or the sampling parameter `KEY`. A
bad one raises a `ValueError` that names the field and never quotes the user's text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from echodraft.drafting.prediction import MAX_PREDICTION_TOKENS

CHAT_FIELD = "prediction"
KEY = "echodraft_prediction"
# So that a huge text is refused before it is tokenised.
MAX_PREDICTION_CHARACTERS = 16 * MAX_PREDICTION_TOKENS


@dataclass(frozen=True)
class PredictionReader:
    """Reads predictions for one model. Tokenising takes a while, so keep it off an event loop.

    Attributes:
        tokenizer: The model's tokenizer, or `None` on a server that takes only token ids.
    """

    tokenizer: Any
    vocab_size: int
    max_tokens: int = MAX_PREDICTION_TOKENS

    def read_chat_field(self, field: object) -> list[int]:
        """The ids of OpenAI's object."""
        return self._tokenize(_content_of(field, CHAT_FIELD), CHAT_FIELD)

    def read_parameter(self, value: Any) -> list[int]:
        """The ids of a text, of OpenAI's object, or of a sequence or array of ids."""
        if isinstance(value, dict):
            value = _content_of(value, KEY)
        if isinstance(value, str):
            return self._tokenize(value, KEY)
        malformed = ValueError(f"{KEY} must be a text or a list of token ids")
        if isinstance(value, bytes | bytearray | memoryview):
            raise malformed
        ids = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(ids, Sequence):
            raise malformed
        _check_size(KEY, len(ids), self.max_tokens, "tokens")
        if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise malformed
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise ValueError(
                f"{KEY} has a token id that is not in the model's vocabulary, "
                f"which goes from 0 to {self.vocab_size - 1}"
            )
        return list(map(int, ids))

    def _tokenize(self, text: str, name: str) -> list[int]:
        _check_size(name, len(text), MAX_PREDICTION_CHARACTERS, "characters")
        if not text:
            return []
        try:
            text.encode()
        except UnicodeError:
            raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate") from None
        if self.tokenizer is None:
            raise ValueError(
                f"{name} is a text, and this server has no tokenizer: give token ids in {KEY}"
            )
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        _check_size(name, len(ids), self.max_tokens, "tokens")
        # A tokenizer may have added tokens that the model cannot write.
        return [token for token in ids if token < self.vocab_size]


def parameter_in(parameters: object) -> Any:
    """The value of `KEY` among a request's extra parameters, which may be no object at all."""
    return parameters.get(KEY) if isinstance(parameters, dict) else None


def _content_of(field: object, name: str) -> str:
    if not isinstance(field, dict) or field.get("type") != "content":
        raise ValueError(
            f'{name} must be an object of the form {{"type": "content", "content": ...}}'
        )
    content = field.get("content")
    if isinstance(content, list):
        _check_size(name, len(content), MAX_PREDICTION_CHARACTERS, "parts")
        if all(map(_is_text_part, content)):
            content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(
            f'{name}.content must be a string, or a list of {{"type": "text", "text": ...}}'
        )
    return content


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    )


def _check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {unit}, and the limit is {limit}: send less of it")
