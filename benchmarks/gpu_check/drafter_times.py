"""The time from a drafter's call to its finished drafts, launches included."""

import itertools
import statistics
import time
from dataclasses import asdict
from functools import cache, partial

import numpy as np
import torch

from benchmarks.gpu_check import vllm_drafters
from benchmarks.gpu_check.texts import make_text
from echodraft import DraftConfig
from echodraft.drafting.backend import DeviceBatch, TokenHistory, make_backend, make_device_backend
from echodraft.drafting.model import PROBABILITY_ONE

NEW_TOKENS = 3  # committed by each request in each step


def plan(options):
    if options.toy:
        sizes, contexts, warmup, steps = [2], [168], 1, 1
    else:
        sizes, contexts, warmup, steps = [1, 32, 256], [1 << 10, 1 << 15, 1 << 17], 10, 50
    config = DraftConfig(max_draft_tokens=2, memory_mb=1) if options.toy else DraftConfig()
    max_model_len = -(-(max(contexts) + (warmup + steps) * NEW_TOKENS) // 256) * 256

    @cache
    def text():
        rng = np.random.default_rng(0)
        rows = [make_text(rng, max_model_len) for _ in range(max(sizes))]
        return np.array(rows, np.int32)

    def run(measure, size, context):
        return measure(config, Batch(text()[:size], context, warmup, steps, options.device))

    drafters = {"echodraft": time_ours}
    settings = {"config": asdict(config), "max_model_len": max_model_len, "steps": steps}
    settings |= {"new_tokens": NEW_TOKENS, "vllm": None}
    if options.vllm:
        for name in vllm_drafters.SPECULATORS:
            drafters[name] = partial(time_theirs, options.vllm, name)
        settings["vllm"] = vllm_drafters.describe(options.vllm)
    # Ours come first: a fault in a kernel of theirs would spoil all that follows it.
    return settings, [
        ({"drafter": name, "batch": size, "context": context}, partial(run, measure, size, context))
        for (name, measure), size, context in itertools.product(drafters.items(), sizes, contexts)
    ]


class Batch:
    """Requests as vLLM holds them. `text` is [requests, max_model_len], revealed step by step."""

    def __init__(self, text, context, warmup, steps, device):
        self.text, self.context, self.warmup = text, context, warmup
        self.ends = [context + (step + 1) * NEW_TOKENS for step in range(warmup + steps)]
        self.tokens = torch.from_numpy(text).to(device)
        self.lengths = torch.full((len(text),), context, dtype=torch.int32, device=device)
        self.num_sampled = torch.full_like(self.lengths, NEW_TOKENS)
        self.num_reqs = len(text)
        self.idx_mapping = torch.arange(len(text), device=device)

    def time(self, propose, keep):
        """Call `propose(length)` in each step. Returns its times, and `keep` of each result."""
        wait = torch.get_device_module(self.tokens.device).synchronize
        calls, totals, kept = [], [], []
        for end in self.ends:
            self.lengths.fill_(end)
            wait()
            began = time.perf_counter()
            drafts = propose(end)
            calls.append(time.perf_counter() - began)
            wait()
            totals.append(time.perf_counter() - began)
            kept.append(keep(drafts))
        call, total = (statistics.median(taken[self.warmup :]) * 1e6 for taken in (calls, totals))
        return {"median_us": total, "call_us": call}, kept


def time_ours(config, batch):
    """Both backends, whose drafts must be the same in every step."""
    device = make_device_backend("triton", config, TokenHistory(batch.tokens, batch.lengths))
    host = make_backend("host", config)
    req_indices, limits = range(batch.num_reqs), (config.token_cost, config.max_draft_tokens)
    for req_index, backend in itertools.product(req_indices, (device, host)):
        backend.start(req_index, batch.text[req_index, : batch.context], "")
    requests = batch.idx_mapping, np.array(req_indices), batch.num_sampled

    def on_device(end):
        return device.propose(DeviceBatch(*requests, NEW_TOKENS, end), *limits)

    def on_host(end):
        for req_index, committed in enumerate(batch.text[:, end - NEW_TOKENS : end].tolist()):
            host.extend(req_index, committed)
        return host.propose(req_indices, *limits)

    times, drafts = batch.time(on_device, lambda d: [field.tolist() for field in d[:3]])
    host_times, expected = batch.time(
        on_host,
        lambda d: [x.tolist() for x in (d.lengths, d.tokens, d.probabilities * PROBABILITY_ONE)],
    )
    for step, (actual, wanted) in enumerate(zip(drafts, expected, strict=True)):
        assert actual == wanted, f"the drafts of step {step} differ from the host backend's"
    mean_length = float(np.mean([lengths for lengths, *_ in drafts]))
    return times | {"host_us": host_times["median_us"], "mean_draft_tokens": mean_length}


def time_theirs(package, name, config, batch):
    propose = vllm_drafters.make(package, name, config.max_draft_tokens, batch)
    times, _ = batch.time(lambda _: propose(), torch.Tensor.tolist)
    return times
