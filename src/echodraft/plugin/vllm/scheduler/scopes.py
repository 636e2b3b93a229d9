"""Decide which requests may draft from each other's text."""

import json
import re
import secrets
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.v1.request import Request

from echodraft.drafting.scopes import choose_scope
from echodraft.plugin.vllm.wire import settings_of

_CHOICE_NUMBER = re.compile(r"^\d+_")  # before the id of a request that has several choices


class Scopes:
    """A worker is told neither a request's `cache_salt` nor which choices belong together."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config
        self._secret = secrets.token_hex(16)  # so that no client can work out another's scope
        self._owners: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def of(self, request: Request) -> str:
        # The choices of a request have one id and one time of arrival. The id alone would not do,
        # since a client can choose it. More streaming input changes the time, so the first is kept.
        name = self._secret, _CHOICE_NUMBER.sub("", request.request_id), request.arrival_time
        owner = self._owners.setdefault(request, json.dumps(name))
        lora, share = request.lora_request, settings_of(self._config).flags.share
        adapter = lora and [lora.lora_name, lora.lora_path]
        return choose_scope(self._clients_salt(request), adapter, share, lambda: owner)

    def _clients_salt(self, request: Request) -> str | None:
        """From 0.36 on, a server that stores auxiliary outputs adds a salt to every request."""
        outputs = self._config.aux_output_config
        if not outputs.enabled or getattr(outputs, "object_key_prefix", None) is None:
            return request.cache_salt
        from vllm.distributed.aux_output_connector.object_store import client_cache_salt

        return client_cache_salt(request.cache_salt)
