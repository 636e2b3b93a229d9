"""Triton's interpreter with less overhead, for servers that run a kernel in every step."""

from sglang_cpu_rig import kernel_traces
from tests.rigs.vllm_cpu.vllm_cpu_rig import interpreter

interpreter.speed_up()
kernel_traces.install()
