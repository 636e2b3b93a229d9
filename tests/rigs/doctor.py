"""`make doctor`: `echodraft doctor` in the environment that an engine needs on its rig.

python -m tests.rigs.doctor sglang | sglang-npu | vllm
"""

import argparse
import subprocess
import sys

from tests.rigs import sglang, vllm
from tests.rigs.commands import ECHODRAFT
from tests.rigs.server import engine_environment

# They are off by default, and `doctor` does not look for the target of a hook that is off.
KDA_FLAGS = {
    "SGLANG_NPU_KDA_VERIFY_PARALLEL_GATES": "1",
    "SGLANG_NPU_KDA_VERIFY_VALUE_BLOCK_SIZE": "64",
}
RIGS = {"sglang": sglang.CPU_ENV, "sglang-npu": sglang.ASCEND_ENV | KDA_FLAGS, "vllm": vllm.RIG_ENV}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.rigs.doctor")
    parser.add_argument("engine", choices=RIGS)
    env = engine_environment(RIGS[parser.parse_args().engine])
    sys.exit(subprocess.call([*ECHODRAFT, "doctor"], env=env))
