"""Serve one model on real SGLang three ways, and compare speed and output. Run by `make demo`."""

import sys

from examples.sglang_comparison import measure, report
from tests.rigs.demo import CODE_EDIT, LONG_COPY, MIXED_BATCH, PROSE
from tests.rigs.sglang import NGRAM, SGLang

# The long prompt runs once, because its prefill is slow on a CPU.
ROUNDS = ((CODE_EDIT, 3), (LONG_COPY, 1), (PROSE, 3), (MIXED_BATCH, 3))

if __name__ == "__main__":
    servers = {
        "no speculation": SGLang("--sleep-on-idle"),
        "stock NGRAM": SGLang("--sleep-on-idle", *NGRAM, env={"ECHODRAFT": "0"}),
        "echodraft": SGLang("--sleep-on-idle", *NGRAM),
    }
    sys.exit(report(measure(servers, ROUNDS), "SmolLM2-135M-Instruct, float32, one CPU thread"))
