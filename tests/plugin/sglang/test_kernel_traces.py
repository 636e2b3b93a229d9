"""The rig's faster interpreter computes what the kernels say, or parity would hide their faults."""

from tests.rigs.sglang_scheduler import forked
from tests.rigs.tiny_language import prompt_ids


def draft_on_both_backends():
    """`Twins` compares the drafts, and all that the two backends learn."""
    from tests.rigs.twins import Twins

    twins, texts, lengths = Twins(token_cost=0.03), [prompt_ids(72, seed) for seed in (0, 1)], []
    for request_id, text in enumerate(texts):
        twins.start(request_id, text[:40])
    for start in range(40, 72, 4):
        lengths += [len(draft.tokens) for draft in twins.propose([0, 1])]
        for request_id, text in enumerate(texts):
            twins.extend(request_id, text[start : start + 4])
    return lengths


def test_traced_kernels_draft_and_learn_as_the_host_does():
    assert sum(forked(draft_on_both_backends, features=["fast_interpreter"])) > 50
