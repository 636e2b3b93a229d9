"""Speculative sampling over a Transformers model, with `Drafter` and `decide`.

python examples/generate.py "One, two, three, one, two, three, one,"
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from echodraft import Drafter
from echodraft.verify import DraftProvider, decide


@torch.inference_mode()
def generate(model, drafter: DraftProvider, prompt, count, temperature, random):
    """`count` tokens that follow the model's own distribution, and the forward passes taken."""
    tokens, cache, passes = list(prompt), DynamicCache(), 0
    drafter.start("request", prompt)
    while len(tokens) < len(prompt) + count:
        drafts = drafter.propose(["request"])[0].tokens
        unseen = torch.tensor([(tokens + drafts)[cache.get_seq_length() :]])
        logits = model(unseen, past_key_values=cache, logits_to_keep=len(drafts) + 1).logits[0]
        rows = torch.softmax(logits.double() / temperature, dim=-1).numpy()
        passes += 1

        result = decide(rows, None, drafts, *random.random((2, len(drafts)))) if drafts else None
        committed = list(result.emitted) if result else []
        if not (result and result.stopped_on_rejection):
            committed.append(int(random.choice(rows.shape[1], p=rows[-1])))
        tokens += committed
        drafter.extend("request", committed)
        cache.crop(len(tokens) - 1)  # drops the rejected drafts
    drafter.finish("request")
    return tokens[len(prompt) :][:count], passes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    prompt, random = tokenizer(args.prompt).input_ids, np.random.default_rng(args.seed)
    tokens, passes = generate(model, Drafter(), prompt, args.tokens, args.temperature, random)
    print(tokenizer.decode(tokens))
    print(f"{len(tokens)} tokens in {passes} forward passes")


if __name__ == "__main__":
    main()
