"""Rollouts for reinforcement learning, with vLLM's offline engine.

    python examples/rollouts_vllm.py --model MODEL --enable-sleep-mode

It takes any of vLLM's engine arguments. Each epoch samples the same prompts, so the memory holds
the last epoch's text, and keeps it while the engine sleeps and takes new weights. A last epoch
starts with the memory cleared.
"""

import os
from pathlib import Path

from vllm import LLM, EngineArgs, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser

PROMPTS = [path.read_text() for path in sorted(Path(__file__).with_name("requests").glob("*.txt"))]


def roll_out(llm, name, prompts, sampling):
    before = counters(llm)
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    steps, accepted = (now - then for now, then in zip(counters(llm), before, strict=True))
    print(f"{name}: {1 + accepted / max(steps, 1):.2f} tokens a step")
    return outputs


def counters(llm):
    values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return [values.get(f"vllm:echodraft_{name}", 0) for name in ("steps", "draft_tokens_accepted")]


def train(llm, rollouts, sleeps):
    """A trainer would learn from `rollouts` here, and send new weights in place of the reload."""
    if sleeps:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights")
    if sleeps:
        llm.wake_up(tags=["kv_cache"])
    llm.reset_prefix_cache()


def main():
    # All rollouts belong to one trainer, so each may be drafted from the others.
    os.environ.setdefault("ECHODRAFT_SHARE", "1")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    parser.set_defaults(speculative_config={"method": "echodraft"})
    parser.add_argument("--prompt", action="append", help="in place of those in examples/requests")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=4, help="of each prompt")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    prompts = options.prompt or PROMPTS
    sampling = SamplingParams(
        n=options.samples, max_tokens=options.max_tokens, temperature=options.temperature
    )

    for epoch in range(1, options.epochs + 1):
        rollouts = roll_out(llm, f"epoch {epoch}", prompts, sampling)
        train(llm, rollouts, options.enable_sleep_mode)
    llm.collective_rpc("echodraft_clear_memory")
    roll_out(llm, "memory cleared", prompts, sampling)


if __name__ == "__main__":
    main()
