"""Triton's interpreter with less overhead, for servers that run a kernel in every step."""

from tests.rigs.vllm_cpu.vllm_cpu_rig import interpreter, kernel_traces

interpreter.speed_up()
kernel_traces.install()
