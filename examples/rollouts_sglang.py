"""RL rollouts on `sglang.Engine`: each epoch is drafted from the text of the last.

    python -m examples.rollouts_sglang --model-path MODEL --speculative-algorithm NGRAM

It takes SGLang's own options, so ECHODRAFT_JOINT=1 and a draft head work too. Nothing is trained:
between epochs the engine gives up its memory and loads the same weights again.
"""

import argparse
import os
import time

import sglang
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

PROMPTS = [
    "Question: A shelf holds 12 books, and 5 are lent out. How many are left?\nAnswer:",
    "Question: A train covers 90 km in 2 hours. What is its speed?\nAnswer:",
]


def roll_out(engine, name, sampling):
    """`sampling` has the parameters of each prompt. Returns the rollouts' texts as token ids."""
    answers = engine.generate(PROMPTS, sampling)
    decoded = sum(answer["meta_info"]["completion_tokens"] - 1 for answer in answers)
    steps = sum(answer["meta_info"].get("spec_verify_ct", 0) for answer in answers)
    print(f"{name}: {decoded / max(steps, 1):.2f} tokens a step", flush=True)
    return [answer["output_ids"] for answer in answers]


def release_memory(engine, tries=50):
    """SGLang refuses for a moment after the last token, until it has dropped the request."""
    for left in reversed(range(tries)):
        try:
            return engine.release_memory_occupation()
        except RuntimeError:
            if not left:
                raise
            time.sleep(0.1)
    return None


def main():
    # All rollouts belong to one trainer, so each may be drafted from the others.
    os.environ.setdefault("ECHODRAFT_SHARE", "1")
    load_plugins()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    ServerArgs.add_cli_args(parser)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--new-tokens", type=int, default=128)
    args = parser.parse_args()
    sampling = {"temperature": args.temperature, "max_new_tokens": args.new_tokens}
    sampling["ignore_eos"] = True

    with sglang.Engine(server_args=ServerArgs.from_cli_args(args)) as engine:
        for epoch in range(1, args.epochs + 1):
            rollouts = roll_out(engine, f"epoch {epoch}", [sampling] * len(PROMPTS))
            release_memory(engine)
            # A trainer would use the device here, and save a checkpoint.
            engine.resume_memory_occupation()
            updated, message, *_ = engine.update_weights_from_disk(args.model_path)
            if not updated:
                raise SystemExit(message)

        # Unless ECHODRAFT_KEEP_MEMORY=1, a flush of your own forgets the text too.
        engine.flush_cache()
        roll_out(engine, "after a flush", [sampling] * len(PROMPTS))

        # A rollout that was kept elsewhere can still be drafted from, by its own request alone.
        engine.flush_cache()
        predicted = [
            sampling | {"custom_params": {"echodraft_prediction": ids}} for ids in rollouts
        ]
        roll_out(engine, "with predictions", predicted)


if __name__ == "__main__":
    main()
