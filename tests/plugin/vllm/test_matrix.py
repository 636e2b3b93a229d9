"""Other ways to run the real server, each against plain decoding."""

import re
from itertools import pairwise

import pytest

from tests.rigs.commands import build_memory
from tests.rigs.models import save_random_model
from tests.rigs.sampling import COIN_FLIPS, MAX_SCORE, worst_score
from tests.rigs.vllm import CHECKED, GRAPHS, VLLM, WARMED_UP, accepted_by_step, speculate
from tests.rigs.vllm_traffic import PROMPTS, PROSE, Watch, expected, mixed_batch, structured_batch

pytestmark = pytest.mark.slow

SYNC = "--no-async-scheduling"
FIXED_COST = {"ECHODRAFT_TOKEN_COST": "0.1"}
CLOCK = {"RIG_CLOCK": "[0.006, 0.0005, 0.0002]"}  # a graph saves little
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


@pytest.mark.parametrize("arguments", [(SYNC,), ()], ids=["sync", "async"])
def test_with_exact_lengths_no_padding_is_verified(plain, arguments):
    with VLLM(*speculate(), *arguments, env=FIXED_COST) as server:
        assert "the worker waits" in server.log
        watch = serve_as_plain(server, plain)
        assert 0 not in watch.rows()
        assert len(lengths(watch)) > 3
        drafted = watch.count("echodraft_steps") - watch.count("echodraft_steps_without_draft")
        # An async scheduler runs a step past each request's end, which is not counted.
        overrun = sum(bool(draft) for step in watch.drafts() for draft in step) - drafted
        assert 0 <= overrun <= (0 if arguments else len(PROMPTS))
        assert structured_batch(server) == expected(plain, structured_batch)


def babble(server, prompts):
    """With few tokens to choose from, a random model repeats itself now and then."""
    return server.generate(prompts, 48, allowed_token_ids=[*range(11, 19)])


def test_tensor_parallel_ranks_draft_and_trim_alike_at_a_measured_cost(tmp_path):
    """The second rank has other flags in its environment, and its drafter goes wrong."""
    ranks = "--tensor-parallel-size", 2, "--worker-cls", "vllm_cpu_rig.uneven.UnevenWorker"
    model = save_random_model(tmp_path, "llama")  # the trained one has three KV heads
    with VLLM(model=model) as reference:
        outputs = babble(reference, PROMPTS)
    for arguments in ((*LAGGED, *GRAPHS), (*speculate(), SYNC)):
        with VLLM(*arguments, *ranks, model=model, env=CLOCK) as server:
            watch = Watch(server)
            assert babble(server, PROMPTS) == outputs
            assert len(lengths(watch)) > 2
            assert re.search(r"^vllm:echodraft_token_cost\S* \d", server.call("/metrics"), re.M)
            assert any(step["shared_out"] for step in watch.steps()) == (SYNC not in arguments)
            first = server.steps(0)
            babble(server, [[1]])  # by whose end the other rank has written those steps down
            assert server.steps(1)[: len(first)] == first


def test_tensor_parallel_ranks_verify_the_same_trees(tmp_path):
    ranks = "--tensor-parallel-size", 2, "--worker-cls", "vllm_cpu_rig.uneven.UnevenWorker"
    model = save_random_model(tmp_path, "llama")
    with VLLM(model=model) as reference:
        outputs = babble(reference, PROMPTS)
    env = CHECKED | WARMED_UP | {"ECHODRAFT_TOKEN_COST": "0.002"}
    with VLLM(*LAGGED, *GRAPHS, *ranks, model=model, env=env) as server:
        assert babble(server, PROMPTS) == outputs
        assert "the drafter learned from" in server.log
        first = server.steps(0)
        assert sum(step["moved_before"] for step in first) > 10
        babble(server, [[1]])  # by whose end the other rank has written those steps down
        assert server.steps(1)[: len(first)] == first


def test_a_recurrent_model_steps_without_a_draft_after_accepted_ones(tmp_path):
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16}
    dense = {"num_local_experts": 0, "shared_intermediate_size": 128}
    layers = ["mamba", "attention"]
    model = save_random_model(tmp_path, "granitemoehybrid", layer_types=layers, **mamba, **dense)
    with VLLM(model=model) as reference:
        [output] = reference.generate(PROSE, 24)
    env = FIXED_COST | {"ECHODRAFT_SHARE": "1"}
    with VLLM(*speculate(), SYNC, model=model, env=env) as server:
        # The memory learns how the output begins, so the drafts stop where it goes on.
        for _ in range(2):
            assert server.generate(PROSE, 12) == [output[:12]]
        watch = Watch(server)
        assert server.generate(PROSE, 24) == [output]
        steps = accepted_by_step([draft for [draft] in watch.drafts()[1:]], output)
    assert any(accepted and not draft for (_, accepted), (draft, _) in pairwise(steps))


@pytest.mark.parametrize(
    ("speculative", "env", "told"),
    [
        ({}, {"RIG_ATTENTION": "host"}, "Host rules out device lengths"),
        ({"enable_adaptive_verification": False}, {}, "=false rules out device lengths"),
        ({"enable_adaptive_verification": True}, {}, "vLLM's adaptive verification trims"),
    ],
    ids=["host lengths", "declined", "asked for"],
)
def test_graphs_without_our_device_lengths(plain, speculative, env, told):
    ours = speculate(speculator_options={"async_trim": "lagged"}, **speculative)
    with VLLM(*ours, *GRAPHS, env=env | CLOCK) as server:
        assert told in server.log
        steps = serve_as_plain(server, plain).steps()
    # A step of trees has our own attention and graphs, whatever the backend takes.
    chains = [step for step in steps if not step["prefill"] and step["parents"] is None]
    ragged = [step for step in chains if len(set(step["tokens"])) > 1]
    asked = speculative.get("enable_adaptive_verification", False)
    assert {(step["graph"], step["shared_out"]) for step in ragged} == {(asked, asked)}


def test_padding_is_verified_but_not_counted(plain):
    with VLLM(*speculate(), env={"ECHODRAFT_TRIM": "0"}) as server:
        watch = serve_as_plain(server, plain)
        assert lengths(watch) == {0, FULL_LENGTH}
        drafted = sum(token != 0 for token in watch.rows())
        assert watch.count("spec_decode_num_draft_tokens") <= drafted < len(watch.rows())


def test_an_unknown_backend_gets_the_stock_shape(plain):
    with VLLM(*LAGGED, *GRAPHS, env={"RIG_ATTENTION": "unknown"}) as server:
        assert "UniformBuilder is not a backend that echodraft knows" in server.log
        assert lengths(serve_as_plain(server, plain)) == {0, FULL_LENGTH}


def test_samples_at_drafted_positions_follow_the_model():
    sampling = {"temperature": 1.0, "top_k": 8}
    with VLLM(*LAGGED, "--max-num-seqs", 16, env={"ECHODRAFT_TOKEN_COST": "0.2"}) as server:
        watch = Watch(server)
        outputs = server.generate(COIN_FLIPS, 12, n=32, **sampling)  # unseeded: vLLM's kernel
        accepted = watch.count("spec_decode_num_accepted_tokens")
        assert 30 < accepted < watch.count("spec_decode_num_verified_tokens") - 30
    assert worst_score(outputs, **sampling) < MAX_SCORE


def test_a_warm_start_outlasts_the_warm_up_and_serves_any_salt(plain, encode, tmp_path):
    [output] = plain.generate(PROSE, 20)
    file = build_memory(tmp_path, encode(PROSE), output)
    env = {"ECHODRAFT_MEMORY_FILE": str(file), "ECHODRAFT_BACKEND": "triton", "RIG_WARM_UP": "1"}
    with VLLM(*speculate(), env=env | FIXED_COST) as server:
        assert f"with 20 tokens from {file}" in server.log
        for salt in "ab":
            watch = Watch(server)
            assert server.generate(PROSE, 20, cache_salt=salt) == [output]
            assert watch.count("spec_decode_num_accepted_tokens") > 12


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
