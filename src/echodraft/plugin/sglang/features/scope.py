"""Tell the drafter which requests may draft from each other's text."""

import secrets
from collections.abc import Callable
from functools import partial

from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from echodraft.drafting.scopes import choose_scope
from echodraft.plugin.hooks import hook

# In `custom_params`. A client that sets it shares only with those whom it has told the value.
_CHOICES = "echodraft_choices"


@hook(
    "sglang.srt.sampling.sampling_params.SamplingParams.for_sample",
    flag="ECHODRAFT_DRAFTER",
    retired_by="the parent's id as a field of a tokenized request",
)
def mark_choices(
    original: Callable[..., SamplingParams], params: SamplingParams, sample_index: int
) -> SamplingParams:
    """SGLang sends each choice of a request as a request of its own, and does not tell the
    scheduler which belong together.
    """
    if sample_index == 0:
        params.custom_params = {**(params.custom_params or {}), _CHOICES: secrets.token_hex(16)}
    return original(params, sample_index)


def scope_of(req: Req, share: bool) -> str:
    # `cache_salt` itself is rewritten for multimodal requests.
    namespace = req.extra_key, req.lora_id
    return choose_scope(req._user_cache_salt, namespace, share, partial(_owner, req))


def _owner(req: Req) -> str:
    """A client can choose the id of a request or of a session, and use one that another had."""
    params = req.sampling_params.custom_params
    mark = params.get(_CHOICES) if isinstance(params, dict) else None
    if req.session is None and isinstance(mark, str) and mark:
        return mark
    holder = req if req.session is None else req.session
    return str(vars(holder).setdefault("echodraft_owner", secrets.token_hex(16)))
