"""Tell the drafter which requests may draft from each other's text."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from echodraft.drafting.scopes import choose_scope

# In `custom_params`. A client that sets it shares only with those whom it has told the value.
_CHOICES = "echodraft_choices"


def mark_choices(original: Callable[..., Any], params: Any, sample_index: int) -> Any:
    """Around `SamplingParams.for_sample`. SGLang sends each choice as a request of its own."""
    if sample_index == 0:
        params.custom_params = {**(params.custom_params or {}), _CHOICES: secrets.token_hex(16)}
    return original(params, sample_index)


def scope_of(req: Any, share: bool) -> str:
    # `cache_salt` itself is rewritten for multimodal requests.
    namespace = req.extra_key, req.lora_id
    return choose_scope(req._user_cache_salt, namespace, share, partial(_owner, req))


def _owner(req: Any) -> str:
    """A client can choose the id of a request or of a session, and use one that another had."""
    params = req.sampling_params.custom_params
    mark = params.get(_CHOICES) if isinstance(params, dict) else None
    if req.session is None and isinstance(mark, str) and mark:
        return mark
    holder = req if req.session is None else req.session
    return str(vars(holder).setdefault("echodraft_owner", secrets.token_hex(16)))
