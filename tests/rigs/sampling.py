"""A statistical test of whether a server's samples follow the model."""

import functools

import torch

from tests.rigs.server import model_path

# It repeats itself, so there is always a draft, and yet the next token is far from certain.
COIN_FLIPS = "Coin flips: heads tails tails heads tails heads heads tails heads tails tails heads"
# Seven scores are compared, so a true sampler passes for all but about one seed in 2,000.
MAX_SCORE = 4


@functools.cache
def _reference():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Where it finds an NPU, the default attention counts on the vendor's way with masks.
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(model_path(), **options)
    return AutoTokenizer.from_pretrained(model_path()), model


@torch.inference_mode()
def worst_score(outputs, temperature, top_k):
    """How far, in standard deviations, outputs for COIN_FLIPS stray from the model.

    Transformers gives the true distribution after each sampled prefix. The first token of an output
    comes from prefill and is left out. Counted are: each of the three likeliest tokens, any other,
    a repeat of the token one or two back, and the prompt's last token.
    """
    tokenizer, model = _reference()
    prompt = tokenizer(COIN_FLIPS).input_ids
    texts = torch.tensor([prompt + output for output in outputs])
    first = len(prompt) + 1
    logits = model(texts, logits_to_keep=texts.shape[1] - len(prompt)).logits[:, :-1]
    top, tokens = logits.topk(top_k)
    chances = (top / temperature).softmax(dim=-1)
    sampled = tokens == texts[:, first:, None]
    assert sampled.any(dim=-1).all(), "a token outside the top k was sampled"
    ranks = torch.arange(top_k).expand_as(tokens)
    events = [ranks == 0, ranks == 1, ranks == 2, ranks > 2, tokens == prompt[-1]]
    events += [tokens == texts[:, first - back : -back, None] for back in (1, 2)]
    scores = []
    for event in events:
        expected, happened = (chances * event).sum(dim=-1), (sampled & event).sum()
        scores.append((happened - expected.sum()).abs() / (expected * (1 - expected)).sum().sqrt())
    return float(max(scores))
