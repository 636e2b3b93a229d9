"""Token streams for tests, with the kinds of repetition that real text has."""

import numpy as np

from echodraft.tools.logs.turns import Turn

WORDS = "the quick brown fox jumps over a lazy dog and naps till dusk café"
CHAT = {"messages": [{"role": "user", "content": WORDS}, {"role": "assistant", "content": WORDS}]}


def phrases(length, seed, vocab=range(2000), book=0):
    """Phrases from a fixed book, the common ones often, with stray tokens between them."""
    author, random = np.random.default_rng(book), np.random.default_rng(seed)
    stock = [author.choice(vocab, author.integers(2, 12)).tolist() for _ in range(150)]
    tokens = []
    while len(tokens) < length:
        tokens += stock[min(random.zipf(1.3), random.integers(1, 150))]
        tokens += random.choice(vocab, random.integers(3)).tolist()
    return tokens[:length]


def turns(count, seed=0, **options):
    texts = (phrases(300, 1000 * seed + index, **options) for index in range(count))
    return [Turn(np.array(text[:100], np.int32), text[100:]) for text in texts]


def generate(drafter, tokens, scope="", prompt=()):
    """Run one whole request that commits `tokens` one at a time."""
    request_id = object()
    drafter.start(request_id, list(prompt), scope=scope)
    for token in tokens:
        drafter.propose([request_id])
        drafter.extend(request_id, [token])
    drafter.finish(request_id)


def draft_for(drafter, prompt, scope="", **overrides):
    request_id = object()
    drafter.start(request_id, prompt, scope=scope)
    [draft] = drafter.propose([request_id], **overrides)
    drafter.finish(request_id)
    return draft
