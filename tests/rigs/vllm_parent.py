"""What the fork server does once, so that none of the vLLM servers that it forks has to.

It loads no general plugin. Each child does that itself, with its own flags.
"""

import atexit
import gc
import importlib
import os

_MODULES = (
    "vllm_cpu_rig.worker",  # first, for its stand-ins
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.launchers.api_server.app_state",
    "vllm.entrypoints.launchers.app",
    "vllm.v1.engine.core",
    "vllm.model_executor.models.transformers",
    "vllm.compilation.backends",
    "pytest",
)

gc.set_threshold(100_000)  # imports make many objects and little garbage
for _name in _MODULES:
    importlib.import_module(_name)
importlib.import_module("echodraft").Drafter()  # which loads the compiled drafter
gc.freeze()  # or each child's collector would walk and copy the pages that they share
atexit.register(os._exit, 0)  # or Triton's bindings report the frozen objects as leaks
