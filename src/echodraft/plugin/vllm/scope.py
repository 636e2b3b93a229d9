"""Tell a worker which requests may draft from each other's text."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from echodraft.drafting.scopes import Throwaway, choose_scope
from echodraft.plugin.vllm import flags_of

_CHOICE_NUMBER = re.compile(r"^\d+_")  # before the id of a request that has several choices
_SECRET = secrets.token_hex(16)  # so that a client cannot work out the scope of another


def carry_scope(
    original: Callable[..., Any], cls: type, request: Any, *args: Any, **kwargs: Any
) -> Any:
    """Around `NewRequestData.from_request`. The attributes are pickled with the fields."""
    data = original(cls, request, *args, **kwargs)
    data.cache_salt = request.cache_salt
    # The choices of a request have one id and one time of arrival. The id alone would not do,
    # since a client can choose it. More streaming input changes the time, so the first is kept.
    owner = _SECRET, _CHOICE_NUMBER.sub("", request.request_id), request.arrival_time
    data.echodraft_owner = vars(request).setdefault("echodraft_owner", json.dumps(owner))
    return data


def scope_of(data: Any, vllm_config: Any) -> str:
    """The scope of a `NewRequestData`. One that no scheduler made shares with no other."""
    if not hasattr(data, "echodraft_owner"):
        return Throwaway(secrets.token_hex(16))
    lora = data.lora_request
    adapter = lora and [lora.lora_name, lora.lora_path]
    salt, share = _clients_salt(data.cache_salt, vllm_config), flags_of(vllm_config).share
    return choose_scope(salt, adapter, share, lambda: data.echodraft_owner)


def _clients_salt(salt: str | None, vllm_config: Any) -> str | None:
    """From 0.36 on, a server that stores auxiliary outputs adds a salt to every request."""
    outputs = vllm_config.aux_output_config
    if not outputs.enabled or getattr(outputs, "object_key_prefix", None) is None:
        return salt
    from vllm.distributed.aux_output_connector.object_store import client_cache_salt

    return client_cache_salt(salt)
