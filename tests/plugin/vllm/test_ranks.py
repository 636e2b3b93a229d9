"""Pipeline stages and data-parallel ranks, which do not all hold the drafts."""

import json

import pytest
from vllm_cpu_rig.clock import Prices

from echodraft.plugin.vllm.worker.data_parallel import Vote, common_width
from tests.rigs import soak
from tests.rigs.models import save_tiny_model
from tests.rigs.tiny_language import STORY, prompt_ids
from tests.rigs.vllm import GRAPHS, VLLM, speculate
from tests.rigs.vllm_heads import save_with_head
from tests.rigs.vllm_traffic import LETTERS, Watch

WIDTHS = 1, 2, 4, 8, 17
CLOCK = {"RIG_CLOCK": json.dumps(Prices(step=0.006, row=0.0003, no_graph=0.01))}
# Drafts are cut short by the budget and by the context limit.
TIGHT = "--max-num-seqs", 8, "--max-model-len", 64, "--max-num-batched-tokens", 72
OURS = speculate(num_speculative_tokens=8, speculator_options={"async_trim": "lagged"})


@pytest.mark.parametrize(
    ("votes", "width"),
    [
        ([Vote(1, 1, 17), Vote(1, 17, 17)], 17),
        ([Vote(200, 1, 17), Vote(2, 17, 17)], 1),
        ([Vote(64, 2, 17), Vote(32, 8, 17)], 4),
        ([Vote(4, 17, 17), Vote(4, 4, 6)], 4),
        ([Vote(), Vote(3, 8, 17)], 8),
        ([Vote(0, 1, 1, prefills=True), Vote(3, 8, 17)], None),
        ([Vote(), Vote()], None),
    ],
)
def test_the_common_width_costs_no_more_rows_than_some_rank_wanted(votes, width):
    assert common_width(votes, WIDTHS) == width


def serve(model, *arguments, attention):
    """Returns each rank's steps in a soak, a batch that arrives at once, and text with no repeats.

    How many of the soak's steps only decode is left to its timing, and of the others' it is not.
    """
    clients = soak.traffic(24, longest_prompt=40, longest_output=24)
    batch = [prompt_ids(6, seed) for seed in range(8)]
    env = CLOCK | {"RIG_ATTENTION": attention}
    with VLLM(*TIGHT, *GRAPHS, *OURS, *arguments, model=model, env=env) as server:
        with VLLM(*TIGHT, model=model) as plain:
            reference, texts = soak.reference(plain, clients), plain.generate(batch, 24)
        watch = Watch(server)
        soak.assert_soak(server, clients, reference)
        assert watch.count("spec_decode_num_accepted_tokens") > len(clients)
        assert server.generate(batch, 24) == texts
        seen = [len(server.steps(rank)) for rank in range(2)]
        server.generate([[token] for token in range(16)], 12, **LETTERS)
        ranks = [server.steps(rank) for rank in range(2)]
    after = [steps[count:] for steps, count in zip(ranks, seen, strict=True)]
    # The clock gives a step 20 rows for nothing, which three requests of the full width exceed.
    loaded = [s for steps in after for s in steps if len(s["tokens"]) > 2 and not s["prefill"]]
    assert sum(min(step["tokens"]) == 9 for step in loaded) < len(loaded) / 3, loaded
    return ranks


def decode_widths(step):
    return {len(draft) + 1 for draft in step["drafts"] if draft}


@pytest.mark.slow
def test_pipeline_stages_trim_alike(tmp_path):
    """The backend would attend to stale KV after a step of unequal widths."""
    model = save_tiny_model(tmp_path)
    first, last = serve(model, "--pipeline-parallel-size", 2, attention="uniform")
    shapes = [[step["tokens"] for step in steps] for steps in (first, last)]
    assert shapes[0][: len(last)] == shapes[1][: len(first)]
    assert max(len(decode_widths(step)) for step in last) == 1
    assert len({step["width"] for step in last if step["graph"]}) > 2
    assert all(step["graph"] for step in last if not step["prefill"])


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["uniform", "any"])
def test_data_parallel_ranks_of_a_moe_model_trim_and_keep_their_graphs(tmp_path, attention):
    model = save_tiny_model(tmp_path, "experts")
    ranks = "--data-parallel-size", 2, "--api-server-count", 1
    for steps in serve(model, *ranks, attention=attention):
        graphs = [step for step in steps if step["graph"]]
        assert len({width for step in graphs for width in step["tokens"]}) > 2
        if attention == "uniform":
            assert max(len(decode_widths(step)) for step in steps) == 1
        else:
            assert any(step["shared_out"] and len(decode_widths(step)) > 1 for step in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", "pipeline", "data"])
def test_ranks_with_a_head_pause_and_resume_together(tmp_path, kind):
    """Ranks that took a change in different steps would run different rows, and fail."""
    model, head = save_with_head(
        tmp_path, "eagle", kind="experts" if kind == "data" else "attention"
    )
    file, prompts = tmp_path / "flags", [STORY, f"1{STORY}"]
    file.write_text("#")
    env = CLOCK | {"ECHODRAFT_JOINT": "1", "ECHODRAFT_LIVE_FLAGS": str(file)}
    ours = speculate(**head, num_speculative_tokens=2, speculator_options={"async_trim": "lagged"})
    ranks = f"--{kind}-parallel-size", 2, "--api-server-count", 1, "--max-num-seqs", 2
    with VLLM(model=model) as plain:
        expected = plain.generate(prompts, 40)
    with VLLM(*GRAPHS, *ours, *ranks, model=model, env=env) as server:
        for text, is_paused in ("#", False), ("ECHODRAFT_MAX_DRAFT=0", True), ("#", False):
            # It takes effect half a second later, while the requests run.
            file.write_text(text)
            for _ in range(10):
                seen = [len(server.steps(rank)) for rank in range(2)]
                assert server.generate(prompts, 40) == expected
                steps = [server.steps(rank)[count:] for rank, count in enumerate(seen)]
                last = [max(step["tokens"]) for each in steps for step in each[-4:]]
                if (max(last) == 1) == is_paused:
                    break
            else:
                pytest.fail(f"{text} has not taken effect: {last}")
        first, second = ([step["tokens"] for step in server.steps(rank)] for rank in range(2))
    assert first
    assert second
    assert kind == "data" or first[: len(second)] == second[: len(first)]
