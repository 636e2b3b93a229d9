"""Hand the drafter a text that one request is expected to write, as OpenAI's `prediction` does.

It goes in as part of the prompt. So it never enters the memory, and a copy of it is resumed after
an edit like any other.
"""

import numpy as np
from numpy.typing import NDArray

from echodraft.drafting.model import WINDOW
from echodraft.drafting.tokens import TokenIds, as_int32

MAX_PREDICTION_TOKENS = 1 << 15
MAX_PREDICTION_ROOM = MAX_PREDICTION_TOKENS + 1 + WINDOW  # the most that it adds to a history

_END = -2  # no id, so a draft stops with the prediction


def with_prediction(prompt_ids: TokenIds, prediction_ids: TokenIds) -> NDArray[np.int32]:
    """The prompt, the prediction, and the prompt's end again, so that the first token matches."""
    prompt, prediction = as_int32(prompt_ids), as_int32(prediction_ids)
    if len(prediction) > MAX_PREDICTION_TOKENS:
        raise ValueError(f"a prediction may have at most {MAX_PREDICTION_TOKENS} tokens")
    if not len(prediction):
        return prompt
    return np.concatenate((prompt, prediction, [_END], prompt[-WINDOW:]), dtype=np.int32)
