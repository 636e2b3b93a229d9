"""On an Ascend 910B or 910C, check that NGRAM leaves greedy output alone, and time it.

    python -m examples.check_ascend --model-path MODEL [more SGLang arguments]

Run it from the root of the checkout, where SGLang and echodraft are installed. It starts one server
at a time, and exits with 1 if a token differs. In bfloat16, a near-tie can flip a token.
"""

import argparse
import os
import sys

from examples.sglang_comparison import measure, report
from tests.rigs.demo import CODE_EDIT, LONG_COPY, MIXED_BATCH, PROSE
from tests.rigs.sglang import NGRAM, NO_GRAPHS, SGLangServer

WORKLOADS = {w.name: w for w in (CODE_EDIT, LONG_COPY, PROSE, MIXED_BATCH)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--graphs", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--requests", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5)
    args, passed_on = parser.parse_known_args()
    rounds = [(WORKLOADS[name], args.repeats) for name in args.requests]
    flags = {name: value for name, value in os.environ.items() if name.startswith("ECHODRAFT")}

    failed = 0
    for graphs in args.graphs:
        common = ["--model-path", args.model_path, "--device", "npu", *passed_on]
        common += NO_GRAPHS if graphs == "off" else ()
        runs = {}
        for name, arguments in ("no speculation", ()), ("echodraft", NGRAM):
            runs |= measure({name: SGLangServer(*common, *arguments, env=flags)}, rounds)
        failed |= report(runs, f"{args.model_path}, graphs {graphs}")
    return failed


if __name__ == "__main__":
    sys.exit(main())
