"""Turn the linalg that triton-ascend hands to its NPU compiler into a function of this process."""

import ctypes
import functools
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from triton._C.libtriton import ir, llvm

_TO_BUFFERS = (
    "--execution-engine-convert-hfusion-to-upstream",
    "--convert-elementwise-to-linalg",
    "--empty-tensor-to-alloc-tensor",
    "--one-shot-bufferize=allow-return-allocs-from-loops",
    "--convert-bufferization-to-memref",
)
_TO_LLVM = (
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--arith-expand=include-bf16",
    "--finalize-memref-to-llvm",
    *(f"--convert-{dialect}-to-llvm" for dialect in ("math", "arith", "func", "cf", "index")),
    "--reconcile-unrealized-casts",
)
_COPY = re.compile(r"memref\.copy (\S+), (\S+) : (.+) to (.+)")


def _optimize(text, passes):
    command = [f"{os.environ['BISHENGIR_BIN']}/bishengir-opt", *passes]
    return subprocess.check_output(command, input=text, text=True)


def _assembly(path):
    context, llvm_context = ir.context(), llvm.context()
    ir.load_dialects(context)
    context.disable_multithreading()  # the process forks afterwards
    llvm.init_targets()
    module = llvm.to_module(ir.parse_mlir_module(str(path), context), llvm_context)
    triple = f"{platform.machine()}-unknown-linux-gnu"
    return llvm.translate_to_asm(str(module), triple, "", "", [], False, False)


@functools.cache
def build(name, lowered):
    # Annotations are hints to the NPU compiler, and Ascend's math functions have libm's names.
    text = re.sub(r"annotation\.mark .*", "", lowered).replace("@__hmf_", "@")
    # As loops, strided copies need no MLIR runtime library.
    text = _COPY.sub(r"linalg.copy ins(\1 : \3) outs(\2 : \4)", _optimize(text, _TO_BUFFERS))
    with tempfile.TemporaryDirectory() as folder:
        module, assembly, library = (Path(folder, f"kernel.{end}") for end in ("mlir", "s", "so"))
        module.write_text(_optimize(text, _TO_LLVM))
        assembly.write_text(_assembly(module))
        subprocess.check_call(["cc", "-shared", assembly, "-lm", "-o", library])
        return ctypes.CDLL(str(library))[name]
