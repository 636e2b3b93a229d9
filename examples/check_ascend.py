"""On an Ascend 910B or 910C, check that NGRAM leaves greedy output alone, and time it.

    python -m examples.check_ascend --model-path MODEL [more SGLang arguments]

Run it from the root of the checkout, where SGLang and echodraft are installed. It runs
`echodraft ab` with graphs off and with graphs on, and exits with 1 if a token differs. In bfloat16,
a near-tie can flip a token.
"""

import argparse
import sys

from examples.workloads import GROUPS, requests, run_ab

FLAGS = "no speculation:", "echodraft: --speculative-algorithm NGRAM"
GRAPHS = {"off": ["--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"], "on": []}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--graphs", nargs="+", choices=GRAPHS, default=GRAPHS)
    parser.add_argument("--requests", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--repeats", default="5")
    args, passed_on = parser.parse_known_args()
    bodies = [body for group in args.requests for body in requests(group)]
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", args.model_path]
    command += ["--device", "npu", *passed_on]
    codes = []
    for graphs in args.graphs:
        print(f"{args.model_path}, graphs {graphs}", flush=True)
        codes.append(run_ab(bodies, FLAGS, ["--repeats", args.repeats], command + GRAPHS[graphs]))
    return max(codes)


if __name__ == "__main__":
    sys.exit(main())
