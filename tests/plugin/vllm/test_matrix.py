"""Other ways to run the real server, each against plain decoding."""

import pytest

from tests.rigs.vllm import VLLM, speculate
from tests.rigs.vllm_traffic import Watch, expected, mixed_batch, structured_batch

pytestmark = pytest.mark.slow

SYNC = "--no-async-scheduling"
FIXED_COST = {"ECHODRAFT_TOKEN_COST": "0.1"}
LAGGED = speculate(speculator_options={"async_trim": "lagged"})
FULL_LENGTH = 8


def serve_as_plain(server, plain):
    watch = Watch(server)
    assert mixed_batch(server) == expected(plain, mixed_batch)
    assert watch.count("spec_decode_num_accepted_tokens") > 20
    assert min(watch.rows()) >= 0
    return watch


def lengths(watch):
    return {len(draft) for step in watch.drafts() for draft in step}


@pytest.mark.parametrize(
    ("arguments", "way"), [((SYNC,), "the scheduler gets"), ((), "the worker waits")]
)
def test_with_exact_lengths_no_padding_is_verified(plain, arguments, way):
    with VLLM(*speculate(), *arguments, env=FIXED_COST) as server:
        assert way in server.log
        watch = serve_as_plain(server, plain)
        assert 0 not in watch.rows()
        assert len(lengths(watch)) > 3
        assert structured_batch(server) == expected(plain, structured_batch)


@pytest.mark.parametrize("arguments", [LAGGED, (*speculate(), SYNC)], ids=["async", "sync"])
def test_tensor_parallel_ranks_draft_and_trim_alike_at_a_measured_cost(plain, arguments):
    # The model's three KV heads do not divide by two, so this one has random weights.
    shape = '{"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}'
    model = ("--load-format", "dummy", "--hf-overrides", shape, "--tensor-parallel-size", 2)
    with VLLM(*model) as reference, VLLM(*model, *arguments) as server:
        watch = Watch(server)
        assert mixed_batch(server) == mixed_batch(reference)
        server.generate("One more request, by whose end both ranks have written the batch down", 1)
        first, second = server.steps(0)[:-1], server.steps(1)
        assert first == second[: len(first)]
        assert len(lengths(watch)) > 2


@pytest.mark.parametrize(
    ("arguments", "env"),
    [((), {"ECHODRAFT_TRIM": "0"}), (("--pipeline-parallel-size", 2), {})],
    ids=["no trimming", "pipeline"],
)
def test_padding_is_verified_but_not_counted(plain, arguments, env):
    with VLLM(*speculate(), *arguments, env=env) as server:
        watch = serve_as_plain(server, plain)
        assert lengths(watch) == {0, FULL_LENGTH}
        drafted = sum(token != 0 for token in watch.rows())
        assert watch.count("spec_decode_num_draft_tokens") <= drafted < len(watch.rows())


def test_a_schedule_of_draft_lengths_by_batch_size(plain):
    schedule = speculate(num_speculative_tokens_per_batch_size=[[1, 2, 5], [3, 4, 2]])
    with VLLM(*schedule) as server:
        assert max(lengths(serve_as_plain(server, plain))) <= 5


def test_switched_off_it_is_the_stock_speculator(plain):
    with VLLM(*LAGGED, env={"ECHODRAFT": "0"}) as server:
        watch = Watch(server)
        assert mixed_batch(server) == expected(plain, mixed_batch)
        assert lengths(watch) == {0, FULL_LENGTH}
        assert 0 not in watch.rows()
        assert "echodraft: up to" not in server.log
