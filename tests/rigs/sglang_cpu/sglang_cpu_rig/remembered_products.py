"""Multiply the same rows by the same weights only once, for servers that get few distinct prompts.

Most of a step's time on a CPU goes into reading the weights. Only an input that is equal bit for
bit is answered from memory, so a wrong token, position or KV cache still changes the output.
Of the ways to update the weights, only the one from disk is supported.
"""

import hashlib
from collections import OrderedDict

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook

_MAX_BYTES = 600 << 20
_MAX_ROWS = 300  # a longer prefill would push out all else
_MIN_WEIGHTS = 1 << 18
_WEIGHT_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"


class _Products:
    def __init__(self):
        self._kept, self._bytes = OrderedDict(), 0

    def clear(self):
        self._kept.clear()
        self._bytes = 0

    def remembering(self, multiply):
        def product(rows, weights, *args, **kwargs):
            others = (value for name, value in kwargs.items() if name != "out")
            is_plain = all(each is None for each in (*args, *others))
            is_layer = rows.ndim == weights.ndim == 2 and weights.numel() >= _MIN_WEIGHTS
            if not (is_plain and is_layer and len(rows) <= _MAX_ROWS):
                return multiply(rows, weights, *args, **kwargs)
            digest = hashlib.sha256(rows.detach().contiguous().numpy()).digest()
            key = multiply, weights.data_ptr(), digest
            if key not in self._kept:
                self._keep(key, multiply(rows, weights))
            self._kept.move_to_end(key)
            out = kwargs.get("out")
            return self._kept[key].clone() if out is None else out.copy_(self._kept[key])

        return product

    def _keep(self, key, result):
        while self._kept and self._bytes + result.nbytes > _MAX_BYTES:
            self._bytes -= self._kept.popitem(last=False)[1].nbytes
        self._kept[key] = result
        self._bytes += result.nbytes


_products = _Products()


@plugin_hook("sglang.srt.managers.scheduler.Scheduler.maybe_init_draft_worker", HookType.AFTER)
def remember_once_loaded(*_):
    torch.nn.functional.linear = _products.remembering(torch.nn.functional.linear)
    torch.matmul = _products.remembering(torch.matmul)


@plugin_hook(f"{_WEIGHT_UPDATER}.update_weights_from_disk", HookType.BEFORE)
def forget(*_, **__):
    _products.clear()
