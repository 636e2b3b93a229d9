"""Serve a request with `max_new_tokens=0` as plain decoding does: a prefill, and no sampling.

Under speculation SGLang samples a token for it all the same. The response then has other logprobs,
and the scoring routes do not read theirs at the positions that were asked for.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers import req
from sglang.srt.runtime_context import get_spec

from echodraft.plugin.sglang.algorithms import is_joint


class Req(req.Req):
    """Takes the place of SGLang's request in the scheduler. A property cannot be hooked."""

    @property
    def is_prefill_only(self) -> bool:
        return self.sampling_params.max_new_tokens == 0 and not _starves_the_head(self)


def refuse_scoring_with_a_head(
    original: Callable[..., None], manager: Any, request: Any, *args: Any, **kwargs: Any
) -> None:
    """Around the front end's check of the positions at which a request is scored."""
    if _starves_the_head(request):
        raise ValueError(
            "Scoring at positions of the prompt (token_indices_to_pool, "
            "multi_item_delimiter_indices) is not supported with a draft head. Send this request "
            "to a server with --speculative-algorithm NGRAM, or with no speculation."
        )
    original(manager, request, *args, **kwargs)


def _starves_the_head(request: Any) -> bool:
    """A prefill that scores at positions returns no hidden states, which a draft head needs."""
    positions = request.token_indices_to_pool, request.multi_item_delimiter_indices
    return positions != (None, None) and is_joint(get_spec().speculative_algorithm)
