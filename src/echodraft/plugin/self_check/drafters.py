"""Compare the Triton drafter with the host's, on the device that it is to run on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from echodraft.drafting.backend import DeviceBatch, HeadDrafts, TokenHistory
from echodraft.drafting.config import DraftConfig
from echodraft.drafting.factory import make_device_backend

_REQUESTS, _PROMPT, _STEPS, _MOST_NEW = 3, 48, 6, 4
_PHRASES, _PHRASE_TOKENS, _WORDS = 6, 7, 40
_HEAD_STEPS = 3
_TOKEN_COST = 0.01


def compare_drafters(config: DraftConfig, device: torch.device | str, joint: bool) -> str | None:
    """Returns how the two differ, in words for the log, or `None` if they agree bit for bit.

    Both are drafters of their own, so the server's learns nothing from this. Up to the default size
    of the memory they have its settings, and so its compiled kernels.
    """
    config = replace(config, shape="chain", memory_mb=min(config.memory_mb, DraftConfig.memory_mb))
    texts = torch.from_numpy(_repetitive_texts(config)).to(device)
    history = TokenHistory(texts.clone(), texts.new_zeros(_REQUESTS))
    names = "host", "triton"
    host, triton = (make_device_backend(name, config, history, joint=joint) for name in names)
    triton.capture()
    for request in range(_REQUESTS):
        for backend in host, triton:
            backend.start(request, texts[request, :_PROMPT].tolist(), "one scope")

    for step, batch in enumerate(_batches(history)):
        history.tokens.copy_(texts)  # a joint backend uses the end of each row as scratch
        ahead = history.lengths[:, None] + torch.arange(_HEAD_STEPS, device=device)
        head = HeadDrafts(texts.gather(1, ahead.long())) if joint else None
        arguments = batch, _TOKEN_COST, config.max_draft_tokens, head
        expected, drafts = host.propose(*arguments), triton.propose(*arguments)
        for name, field, wanted in zip(drafts._fields, drafts, expected, strict=True):
            if not torch.equal(field, wanted):
                return f"the Triton drafter's {name} differ from the host drafter's in step {step}"
    learned, wanted_learning = triton.export_memory(), host.export_memory()
    for name, part, wanted_part in zip(learned._fields, learned, wanted_learning, strict=True):
        if not np.array_equal(part, wanted_part):  # type: ignore[arg-type]
            return f"the Triton drafter has learned other {name} than the host drafter"
    return None


def _repetitive_texts(config: DraftConfig) -> np.ndarray:
    """[requests, tokens] of a few phrases, which the requests share."""
    rng = np.random.default_rng(0)
    words = min(_WORDS, config.vocab_size)
    phrases = rng.integers(words, size=(_PHRASES, _PHRASE_TOKENS), dtype=np.int32)
    length = _PROMPT + _STEPS * _MOST_NEW + _HEAD_STEPS + config.max_draft_tokens
    chosen = rng.integers(_PHRASES, size=(_REQUESTS, length // _PHRASE_TOKENS + 1))
    return phrases[chosen].reshape(_REQUESTS, -1)


def _batches(history: TokenHistory) -> Iterator[DeviceBatch]:
    """In each step, the requests gain different numbers of tokens."""
    indices, lengths = np.arange(_REQUESTS), np.full(_REQUESTS, _PROMPT)
    on_device = torch.from_numpy(indices).to(history.tokens.device)
    for step in range(_STEPS):
        lengths += 1 + (indices + step) % _MOST_NEW
        history.lengths.copy_(torch.from_numpy(lengths))
        sampled = torch.ones_like(history.lengths)
        yield DeviceBatch(on_device, indices, sampled, _MOST_NEW, int(lengths.max()))
