"""Check the Triton backend on a GPU, and time it beside vLLM's `ngram_gpu` and `suffix`.

    python benchmarks/gpu_drafters.py                 # with vLLM installed
    python benchmarks/gpu_drafters.py --vllm FOLDER   # or unpacked

It exits non-zero if a draft differs from the host backend's. With TRITON_INTERPRET=1 it runs on
a CPU, where only that check means anything.
"""

import argparse
import itertools
import statistics
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
import triton

from echodraft import DraftConfig
from echodraft.plugin.vllm.sources import HostSource, TritonSource

CONFIG = DraftConfig()
DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
NEW_TOKENS = 3  # committed by each request in each step


def make_text(rng, length):
    """Tokens with a language's skew, a third of them in runs that are copied from earlier."""
    text = rng.zipf(1.2, length) % 50_000
    for end in range(96, length, 96):
        source = rng.integers(end - 64)
        text[end - 32 : end] = text[source : source + 32]
    return text


class Batch:
    """Requests as vLLM holds them. `advance` reveals the next tokens of each."""

    def __init__(self, size, context, steps, max_model_len):
        rng = np.random.default_rng(0)
        length = context + steps * NEW_TOKENS
        self.text = np.stack([make_text(rng, length) for _ in range(size)])
        self.context = context
        self.tokens = torch.zeros(size, max(length, max_model_len), dtype=torch.int32)
        self.tokens[:, :length] = torch.from_numpy(self.text)
        self.tokens = self.tokens.to(DEVICE)
        self.lengths = torch.full((size,), context, dtype=torch.int32, device=DEVICE)
        self.num_sampled = torch.full_like(self.lengths, NEW_TOKENS)
        self.num_reqs = size
        self.idx_mapping_np = np.arange(size)
        self.idx_mapping = torch.arange(size, device=DEVICE)
        self.seq_lens_cpu_upper_bound = torch.full((size,), length)

    def advance(self):
        self.lengths += NEW_TOKENS


def ours(source_class, batch):
    source = source_class(CONFIG, batch.tokens, batch.lengths)
    for slot, text in enumerate(batch.text):
        source.open(slot, text[: batch.context], "")
    settings = NEW_TOKENS, CONFIG.token_cost, CONFIG.max_draft_tokens
    return lambda: source.propose(batch, batch.num_sampled, *settings)


def theirs(speculator_class, batch):
    from vllm.config import SpeculativeConfig

    spec = SimpleNamespace(
        num_speculative_tokens=CONFIG.max_draft_tokens,
        prompt_lookup_min=2,
        prompt_lookup_max=5,
        enable_adaptive_verification=False,
        **{
            name: field.default
            for name, field in SpeculativeConfig.__pydantic_fields__.items()
            if name.startswith("suffix_")
        },
    )
    config = SimpleNamespace(
        speculative_config=spec,
        scheduler_config=SimpleNamespace(max_num_seqs=batch.num_reqs),
        model_config=SimpleNamespace(max_model_len=batch.tokens.shape[1]),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=batch.tokens),
        total_len=SimpleNamespace(gpu=batch.lengths),
    )
    speculator = speculator_class(config, DEVICE, states)
    last = torch.zeros_like(batch.idx_mapping)
    unused = [None] * 4
    return lambda: speculator.propose(batch, *unused, batch.num_sampled, None, last, *unused[:3])


def wait():
    if DEVICE.type != "cpu":
        torch.cuda.synchronize()


def measure(batch, steps):
    """Each drafter's median microseconds, and whether ours always agreed with the host's."""
    from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

    reference = ours(HostSource, batch)
    drafters = {
        "ngram_gpu": theirs(NgramGPUSpeculator, batch),
        "suffix": theirs(SuffixSpeculator, batch),
        "echodraft": ours(TritonSource, batch),
    }
    seconds, same = {name: [] for name in drafters}, True
    for _ in range(steps):
        batch.advance()
        drafts = {}
        for name, propose in drafters.items():
            wait()
            began = time.perf_counter()
            drafts[name] = propose()
            wait()
            seconds[name].append(time.perf_counter() - began)
        same &= all(map(torch.equal, drafts["echodraft"], reference()))
    return {name: statistics.median(taken) * 1e6 for name, taken in seconds.items()}, same


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vllm", help="a folder that holds an unpacked vLLM wheel")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--contexts", type=int, nargs="+", default=[1 << 10, 1 << 15, 1 << 17])
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here")
    if args.vllm:
        sys.path.insert(0, args.vllm)

    print("Microseconds from the call to the finished drafts, launches included. Target: suffix")
    print("over echodraft is at least 1 under 32k tokens of context, and at least 2 from there.")
    print("batch context ngram_gpu    suffix echodraft ratio target drafts")
    all_same = True
    for size, context in itertools.product(args.batches, args.contexts):
        times, same = measure(Batch(size, context, args.steps, max(args.contexts)), args.steps)
        ratio = times["suffix"] / times["echodraft"]
        target = "met" if ratio >= (2 if context >= 1 << 15 else 1) else "missed"
        figures = " ".join(f"{value:9.0f}" for value in times.values())
        verdict = "same" if same else "DIFFERENT"
        print(f"{size:5} {context:7} {figures} {ratio:5.2f} {target:>6} {verdict}")
        all_same &= same
    return int(not all_same)


if __name__ == "__main__":
    sys.exit(main())
