"""`make doctor`: `echodraft doctor` in the environment that an engine needs on its rig."""

import subprocess
import sys

from tests.rigs import sglang, vllm
from tests.rigs.commands import ECHODRAFT
from tests.rigs.server import engine_environment

if __name__ == "__main__":
    rigs = {"sglang": sglang.CPU_ENV, "sglang-npu": sglang.ASCEND_ENV, "vllm": vllm.RIG_ENV}
    sys.exit(subprocess.call([*ECHODRAFT, "doctor"], env=engine_environment(rigs[sys.argv[1]])))
