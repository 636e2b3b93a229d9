"""Both backends merge a draft head's chain with ours alike, bit for bit."""

import random

import pytest
import torch

from echodraft.drafting import head_model as h
from echodraft.drafting.backend import HeadDrafts
from echodraft.kernels.drafter.state import SCAN_BLOCK
from tests.rigs.streams import Device
from tests.rigs.twins import HistoryTwins, Twins, assert_same_learning

VOCAB_SIZE = 1000


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))]
)
def test_any_calls(seed):
    rng, depth = random.Random(seed), (5, 3, 1)[seed % 3]
    alphabet = [*range(6)] * 4 + [-1, VOCAB_SIZE - 1, VOCAB_SIZE]
    prompts = [rng.choices(alphabet, k=rng.randrange(40)) for _ in range(2 + seed % 2)]
    twins = Twins(max_draft_tokens=depth, vocab_size=VOCAB_SIZE)
    ids = [*range(len(prompts))]
    for request_id, prompt_ids in enumerate(prompts):
        twins.start(request_id, prompt_ids * rng.randint(1, 3))
    for _ in range(4):
        rng.shuffle(ids)
        options = {"token_cost": rng.choice([0, 0.3]), "max_tokens": depth - (rng.random() < 0.2)}
        chains = [rng.choices(range(6), k=rng.randint(0, 3)) for _ in ids]
        if rng.random() < 0.2:
            drafts = twins.propose(ids, **options)
        else:
            confidences = [[rng.choice([0, 1, rng.random()]) for _ in chain] for chain in chains]
            options["head_confidences"] = rng.choice([None, confidences])
            drafts = twins.propose(
                ids, chains, sampled=[rng.random() < 0.3 for _ in ids], **options
            )
        for request_id, draft, chain in zip(ids, drafts, chains, strict=True):
            written = rng.choice([draft.tokens, chain])[: rng.randint(0, depth)]
            twins.extend(request_id, written + rng.choices([-1, *range(6)], k=rng.randint(0, 2)))


def test_a_copy_that_begins_within_the_heads_chain_is_found_in_any_block():
    twins = Twins(max_draft_tokens=5, token_cost=0.01)
    text = [*range(100, 100 + SCAN_BLOCK - 2)]  # the head's tokens begin a second block
    twins.start(0, [*text, 1])
    [draft] = twins.propose([0], [text[:3]])
    assert (draft.tokens, draft.from_head) == (text[:5], [True] * 3 + [False] * 2)


def test_a_sampled_chain_is_followed_again_where_our_token_turns_out_to_be_the_heads():
    twins = Twins(max_draft_tokens=4, token_cost=0.01)
    twins.start(0, [*range(40), -1, *range(39)])
    for _ in range(5):  # the head is wrong on a sure copy
        twins.start(1, [*range(40), -1, *range(39)])
        twins.propose([1], [[7]], sampled=True)
        twins.extend(1, [39])
        twins.finish(1)
    [draft] = twins.propose([0], [[39, 70, 71]], sampled=True)
    assert (draft.tokens[:3], draft.from_head[:3]) == ([39, 70, 71], [False, True, True])


def test_counts_are_halved_alike():
    twins = HistoryTwins(rows=2, joint=True)
    learned = twins.host.export_memory()
    learned.head_counts[:] = (1 << h.COUNT_BITS) - 1, 301, 77, 0
    for backend in twins.backends:
        backend.import_memory(learned)
    for req_index in range(2):
        twins.start(req_index, [1, 2, 3])
    for new in [4], [5, 6]:
        twins.step({0: new, 1: new}, head=HeadDrafts(torch.tensor([[5, 9]] * 2)))
    assert_same_learning(*twins.backends)
    assert [256, 151, 38, 0] in twins.triton.export_memory().head_counts.tolist()


@pytest.mark.parametrize("graphs", [True, False])
def test_an_engines_tensors_under_streams_and_graphs(graphs):
    chains = torch.tensor([[3, 1, 2, 7], [1, -1, 1 << 40, 8]]).T
    confidences = torch.tensor([[0.99, 0.5, torch.nan, 2], [0.125, -1, 1, torch.inf]]).T
    head = HeadDrafts(chains, confidences, torch.tensor([False, True, False, False]))
    with Device(graphs).installed() as device:
        twins = HistoryTwins(max_model_len=16, depth=4, joint=True)
        twins.triton.capture()
        compiled = {*device.compiled}
        for req_index in range(5):
            twins.start(req_index, [1, 2, 3] * 3)
        twins.step({3: [1], 0: [1], 2: [1], 1: [1]}, max_tokens=4, head=head)
        head = head._replace(verified=torch.tensor([0, 0, 1, 1], dtype=torch.int32))
        twins.step({1: [7, 8], 0: [1], 2: [2], 3: [3, 1]}, max_tokens=3, head=head, silent=[2])
        twins.step({0: [2], 4: [1]}, max_tokens=4)
        # The rows end after one more token and after none.
        narrow = HeadDrafts(chains[[3, 3, 3]].int())
        drafts = twins.step({1: [9, 9, 6], 3: [9, 9, 9, 6], 4: [6]}, 1, 4, narrow)
        assert drafts == [[7, 0, 0, 0], [0, 0, 0, 0], [7, 8, 0, 0]]
        assert_same_learning(*twins.backends)
        assert device.compiled == compiled


def test_a_step_with_a_head_is_two_launches_and_two_replays():
    with Device().installed() as device:
        twins = HistoryTwins(joint=True)
        twins.triton.capture()
        twins.start(0, [1, 2, 3] * 9)
        twins.step({0: [1]})
        batch = twins.batch({0: [2]})
        del device.calls[:]
        twins.triton.propose(batch, 0.1, 2, HeadDrafts(torch.tensor([[3]])))
        assert device.calls == ["stage_kernel", "stage_head_kernel", "replay", "replay"]


def test_a_backend_that_is_not_joint_refuses_a_head():
    twins = HistoryTwins()
    twins.start(0, [1])
    with pytest.raises(ValueError, match="joint"):
        twins.triton.propose(twins.batch({0: [2]}), 0.1, 2, HeadDrafts(torch.tensor([[3]])))
