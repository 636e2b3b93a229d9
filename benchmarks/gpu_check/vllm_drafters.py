"""vLLM's `ngram_gpu` and `suffix`, each loaded from its one file, with no vLLM around it."""

import importlib.util
import logging
import re
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

SPECULATORS = {
    "ngram_gpu": ("ngram", "NgramGPUSpeculator"),
    "suffix": ("suffix", "SuffixSpeculator"),
}
# The lookup range of our other benchmarks, and vLLM's defaults for the rest.
SETTINGS = {
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
    "enable_adaptive_verification": False,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_max_cached_requests": 10_000,
    "suffix_decoding_corpus_tokens": 1 << 20,
}
# All that the two files import from vLLM. What is None serves annotations or calls not made here.
_IMPORTS = {
    "vllm.config": {"VllmConfig": None},
    "vllm.logger": {"init_logger": logging.getLogger},
    "vllm.triton_utils": {"HAS_TRITON": True, "tl": tl, "triton": triton},
    "vllm.utils.torch_utils": {"async_tensor_h2d": None},
    "vllm.v1.worker.gpu.input_batch": {"InputBatch": None},
    "vllm.v1.worker.gpu.spec_decode.speculator": {"BaseSpeculator": object},
}


def describe(package):
    """A checkout of vLLM that was never built has no version."""
    path = Path(package, "_version.py")
    found = path.is_file() and re.search(r"__version__ = .*['\"](.+)['\"]", path.read_text())
    return {"version": found[1] if found else None, **SETTINGS}


@cache
def _load(package, name):
    folder, class_name = SPECULATORS[name]
    path = Path(package, "v1/worker/gpu/spec_decode", folder, "speculator.py")
    spec = importlib.util.spec_from_file_location(f"vllm_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules.update({name: SimpleNamespace(**names) for name, names in _IMPORTS.items()})
    try:
        spec.loader.exec_module(module)
    except ImportError as error:
        raise ImportError(f"{path} imports more than vLLM 0.36's does: {error}") from None
    finally:
        for stand_in in _IMPORTS:
            del sys.modules[stand_in]
    return getattr(module, class_name)


def make(package, name, draft_tokens, batch):
    """A function that drafts [requests, draft_tokens] for a `drafter_times.Batch`."""
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(num_speculative_tokens=draft_tokens, **SETTINGS),
        scheduler_config=SimpleNamespace(max_num_seqs=batch.num_reqs),
        model_config=SimpleNamespace(max_model_len=batch.tokens.shape[1]),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=batch.tokens),
        total_len=SimpleNamespace(gpu=batch.lengths),
    )
    speculator = _load(package, name)(config, batch.tokens.device, states)
    last = torch.zeros_like(batch.idx_mapping)
    unused = [None] * 4
    return lambda: speculator.propose(batch, *unused, batch.num_sampled, None, last, *unused[:3])
