"""Requests share drafts exactly when they could share vLLM's prefix cache."""

import json
from collections.abc import Callable
from typing import Any

_ATTRIBUTE = "echodraft_cache_salt"


def carry_cache_salt(
    original: Callable[..., Any], cls: type, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `NewRequestData.from_request`. The attribute is pickled with the fields."""
    data = original(cls, request, *args, **kwargs)
    setattr(data, _ATTRIBUTE, request.cache_salt or "")
    return data


def scope_of(data: Any) -> str:
    """The scope of a `NewRequestData`. One whose salt is unknown shares with no other."""
    if not hasattr(data, _ATTRIBUTE):
        return json.dumps(data.req_id)
    lora = data.lora_request
    return json.dumps([getattr(data, _ATTRIBUTE), lora and [lora.lora_name, lora.lora_path]])
