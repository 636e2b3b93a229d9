"""Compile the drafter's real launches for a GPU that is not there, and print what each uses.

Run as `python -m tests.rigs.triton_compile TARGET`, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from echodraft.drafting.backend import DeviceBatch, HeadDrafts, TokenHistory
from echodraft.drafting.config import ServerConfig
from echodraft.drafting.factory import make_device_backend
from echodraft.drafting.preload import Preload

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def _number(pattern, text):
    return int(re.search(pattern, text)[1])


def resources(kernel):
    """A thread's registers, and its bytes of stack, which is where spills go."""
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            text = subprocess.check_output(command, text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    registers, spilled = (_number(pattern, text) for pattern in patterns)
    return {"kernel": kernel.name, "registers": registers, "spilled": spilled}


def pretend_driver(target):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )


@contextmanager
def compile_only(target):
    """Launches compile for `target` and do not run. Yields their binaries, by hash."""
    pretend_driver(target)
    binaries, run = {}, triton.JITFunction.run

    def compile_launch(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        binaries[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_launch):
        yield binaries


def launch_as_a_server(preloaded=False, joint=False, **settings):
    tokens = torch.zeros((64, 4096), dtype=torch.int32)
    preload = Preload.of([([], [1])], 1) if preloaded else None
    lengths = torch.zeros(64, dtype=torch.int32)
    history = TokenHistory(tokens, lengths)
    backend = make_device_backend("triton", ServerConfig(**settings), history, preload, joint=joint)
    backend.capture()
    # Triton specializes on ones, multiples of 16 and wide integers, unless told not to.
    for size in (1, 3, 16, 40):
        rows = torch.arange(1, size + 1)
        backend.start(size, range(size), "scope" * size)
        batch = DeviceBatch(rows, rows.numpy(), rows.int(), size, size * 2048)
        steps = torch.ones(size, size + 1)[:, 1:]
        heads = (
            None,
            HeadDrafts(steps.int().T),
            HeadDrafts(steps.long(), steps, rows > 1, rows.int()),
        )
        for head in heads if joint else heads[:1]:
            backend.propose(batch, size / 32768, min(size, 8), head)


if __name__ == "__main__":
    name, *settings = sys.argv[1:]
    with compile_only(TARGETS[name]) as binaries:
        launch_as_a_server(**json.loads(next(iter(settings), "{}")))
    print(json.dumps([resources(kernel) for kernel in binaries.values()]))
