"""SGLang's real NPU code on the pretend Ascend. Run by `make demo ENGINE=sglang-npu`."""

import sys

from examples.sglang_comparison import measure, report
from tests.rigs.demo import CODE_EDIT, MIXED_BATCH, PROSE
from tests.rigs.sglang import NGRAM, SGLangOnAscend

ROUNDS = ((CODE_EDIT, 1), (PROSE, 1), (MIXED_BATCH, 1))

if __name__ == "__main__":
    servers = {
        "no speculation": SGLangOnAscend("--sleep-on-idle"),
        "stock drafter": SGLangOnAscend("--sleep-on-idle", *NGRAM, env={"ECHODRAFT_DRAFTER": "0"}),
        "echodraft": SGLangOnAscend("--sleep-on-idle", *NGRAM),
    }
    sys.exit(
        report(measure(servers, ROUNDS), "The pretend Ascend: the times are a CPU's, not an NPU's")
    )
