"""A pytest plugin under which Triton-Ascend's `kernel.warmup` works with no CANN and no device.

The real front end and `bishengir-compile` run. The last step, CANN's `hivmc`, is missing, so the
kernel has no binary and cannot be launched. It goes with the pretend Ascend.
"""

import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

ARCH = "Ascend910_9362"
BISHENGIR = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
STAGES = "hfusion", "hivm", "triton-kernel"


def pytest_configure():
    # Triton loads a backend's file under a name of its own, so an import would give a second copy.
    compiler = backends["ascend"].compiler.add_stages.__globals__

    def compile_up_to_hivmc(linalg, metadata, _options):
        source, _ = compiler["_parse_linalg_metadata"](linalg, metadata)
        command = [BISHENGIR, "kernel.mlir", f"--target={ARCH}", "-o", "kernel"]
        command += [f"--enable-{stage}-compile=true" for stage in STAGES]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.mlir").write_text(source)
            result = subprocess.run(command, cwd=folder, capture_output=True, check=False)
        if b"External hivmc run fails" not in result.stderr:
            result.check_returncode()
        return b""

    compiler["linalg_to_bin_enable_npu_compile_A2_A3"] = compile_up_to_hivmc
    device = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: GPUTarget("npu", ARCH, 0),
    )
    triton.runtime.driver.set_active(device)
