"""`make demo`: `echodraft ab` on a real engine and a small model, on this machine's CPU.

python -m tests.rigs.demo {sglang,sglang-npu,vllm} [--save]
"""

import argparse
import json
import shlex
import sys
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.results import add_save_option, save
from echodraft.tools.cli.ab_tables import print_summary
from examples.workloads import requests, run_ab
from patches.series import Series
from tests.rigs import sglang, vllm
from tests.rigs.server import engine_environment

NGRAM = shlex.join(sglang.NGRAM)
SHORT = [*requests("code edit"), *requests("prose"), *requests("mixed batch")]


class Demo(NamedTuple):
    bodies: list[dict]
    flags: tuple[str, ...]
    options: list
    command: list[str]
    env: dict[str, str]
    unmet: Callable[[], list[str]] = list  # after the run: what its server should have done


def on_sglang():
    print("SGLang on one CPU thread, with SmolLM2-135M-Instruct in float32. About 10 minutes.")
    flags = "no speculation:", f"stock NGRAM: ECHODRAFT=0 {NGRAM}", f"echodraft: {NGRAM}"
    bodies = SHORT + requests("long copy", repeats=1)  # its prefill is slow on a CPU
    return bodies, flags, ["--together"], *sglang.SGLang.launch("--sleep-on-idle")


def on_sglang_npu():
    print("SGLang's NPU code on the pretend Ascend. The times are a CPU's, not an NPU's.")
    flags = "no speculation:", f"stock drafter: ECHODRAFT_DRAFTER=0 {NGRAM}", f"echodraft: {NGRAM}"
    return SHORT, flags, ["--repeats", 1], *sglang.SGLangOnAscend.launch(graphs=True)


def on_vllm():
    release, records = Series("vllm").version, tempfile.TemporaryDirectory()
    print(f"vLLM {release} on the CPU rig, with its default graphs and async scheduling.")
    print("echodraft runs as on a GPU, with the Triton drafter and device lengths.")
    print("Triton is interpreted, so go by the counts and not by the times.")

    def speculate(method, **options):
        return shlex.join(vllm.speculate(method, **options))

    # A GPU's defaults: the Triton drafter, and no wait for the step in flight.
    ours = speculate("echodraft", speculator_options={"async_trim": "lagged"})
    recorded = shlex.quote(f"RIG_STEPS={records.name}")
    lookup = {"num_speculative_tokens": 8, "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    flags = (
        "no speculation:",
        f"ngram_gpu: {speculate('ngram_gpu', **lookup)}",
        f"suffix: {speculate('suffix', num_speculative_tokens=8)}",
        f"echodraft: ECHODRAFT_BACKEND=triton ECHODRAFT_TOKEN_COST=0.1 {recorded} {ours}",
    )
    # The device shares a step's rows out only in a batch. No prompt is sent twice, since `suffix`
    # ignores salts and would draft the second answer from the first.
    bodies = [*requests("code edit"), *requests("prose and list")]
    options, launch = ["--repeats", 1, "--token-cost", 0.1], vllm.VLLM.launch(*vllm.GRAPHS)
    return bodies, flags, options, *launch, lambda: vllm.missing_gpu_defaults(records.name, release)


DEMOS = {"sglang": on_sglang, "sglang-npu": on_sglang_npu, "vllm": on_vllm}
# The rest of `ab`'s result names the temporary request file.
SAVED = "groups", "total_work", "greedy_requests", "divergences"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=DEMOS)
    add_save_option(parser)
    args = parser.parse_args(arguments)
    bodies, flags, options, command, env, unmet = Demo(*DEMOS[args.engine]())
    sys.stdout.flush()
    with tempfile.TemporaryFile() as output:
        env = engine_environment(env)
        code = run_ab(bodies, flags, [*options, "--json"], command, env, stdout=output)
        output.seek(0)
        result = output.read()
    if result:  # otherwise `ab` has said what failed
        summary = json.loads(result)
        print_summary(summary)
        if missing := unmet():
            print(f"The server with echodraft did not {', nor '.join(missing)}.", file=sys.stderr)
            return 1
        if args.save:
            name, results = f"demo_{args.engine.replace('-', '_')}", {k: summary[k] for k in SAVED}
            save(name, results, f"make demo ENGINE={args.engine} SAVE=1")
    return code


if __name__ == "__main__":
    sys.exit(main())
