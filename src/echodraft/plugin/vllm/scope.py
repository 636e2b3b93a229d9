"""Requests share drafts exactly when they could share vLLM's prefix cache."""

import json
from collections.abc import Callable
from typing import Any


def carry_cache_salt(
    original: Callable[..., Any], cls: type, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `NewRequestData.from_request`. The attribute is pickled with the fields."""
    data = original(cls, request, *args, **kwargs)
    data.cache_salt = request.cache_salt
    return data


def scope_of(data: Any) -> str:
    """The scope of a `NewRequestData`. One whose salt is unknown shares with no other."""
    if not hasattr(data, "cache_salt"):
        return json.dumps(data.req_id)
    lora = data.lora_request
    return json.dumps([data.cache_salt or "", lora and [lora.lora_name, lora.lora_path]])
