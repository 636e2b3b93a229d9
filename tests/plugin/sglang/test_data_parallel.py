"""Attention ranks that serve different requests, against plain decoding on one rank."""

import functools
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.plugin.sglang.data_parallel import (
    RANKS_ENV,
    TWO_RANKS,
    assert_every_kind_of_step,
    recording_steps,
    soak_steps,
    widths_of_a_copy,
)
from tests.plugin.sglang.drafting import MEASURED
from tests.plugin.sglang.prompts import SHARED, start_line
from tests.plugin.sglang.test_parity import (
    COMPILED,
    CROWDED,
    ENV,
    assert_drafts_went_both_ways,
    counting,
    parity_reference,
    soak_reference,
)
from tests.rigs import parity, soak
from tests.rigs.deepseek import save_deepseek
from tests.rigs.models import save_tiny_model
from tests.rigs.server import set_live_flags
from tests.rigs.sglang import NGRAM, SGLang
from tests.rigs.sglang_heads import as_arguments, head_options
from tests.rigs.sglang_scheduler import CHECKED, WARMED_UP

slow = pytest.mark.slow
COMMON = (*SHARED, "--enable-return-hidden-states")
AS_ON_CUDA = "overlap", "recorder", "sampling_kernel", "heads", "data_parallel"
# How each kind of model is saved, and the rig's features and the arguments that it needs.
MODELS = {
    "qwen3": (save_tiny_model, (), ()),
    "mla": (save_deepseek, ("mla",), ()),
    "gdn": (save_tiny_model, ("hybrids",), ("--disable-radix-cache", "--max-mamba-cache-size", 32)),
}


class Setting(NamedTuple):
    kind: str = "qwen3"
    head: str | None = None
    drafter: str = "host"


class Pair(NamedTuple):
    plain: SGLang
    ours: SGLang
    setting: Setting
    live_flags: Path


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    """Returns a kind's model and its plain server."""
    with ExitStack() as servers:

        @functools.cache
        def start(kind):
            save, features, arguments = MODELS[kind]
            model = save(tmp_path_factory.mktemp(kind), kind)
            arguments = *COMMON, *arguments, "--max-running-requests", 16
            plain = SGLang(*arguments, features=features, model=model, env=ENV, warm=True)
            return model, servers.enter_context(plain)

        yield start


def data_parallel(model, *arguments, env=None, features=(), graphs=True):
    features += ("graphs",) * graphs
    arguments = *SHARED, *CROWDED, "--chunked-prefill-size", 96, *TWO_RANKS, *arguments
    arguments += "--enable-metrics", "--decode-log-interval", 1
    env = ENV | RANKS_ENV | (env or {})
    return SGLang(*arguments, features=(*AS_ON_CUDA, *features), model=model, env=env, warm=True)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(Setting("mla"), id="MLA with experts"),
        pytest.param(Setting(drafter="triton"), id="device history", marks=slow),
        pytest.param(Setting("gdn"), id="GDN", marks=slow),
        pytest.param(Setting(head="EAGLE3"), id="EAGLE3", marks=slow),
        pytest.param(Setting("mla", "NEXTN", "triton"), id="MTP", marks=slow),
    ],
)
def pair(request, plain_server, tmp_path_factory):
    setting, folder = request.param, tmp_path_factory.mktemp("ours")
    (model, plain), (_, features, arguments) = plain_server(setting.kind), MODELS[setting.kind]
    method = NGRAM
    if setting.head:
        method = as_arguments(head_options(setting.head, model, folder / "head"))
    (live_flags := folder / "flags").write_text("#")
    env = CHECKED | WARMED_UP
    env |= {
        "ECHODRAFT_BACKEND": setting.drafter,
        "ECHODRAFT_JOINT": str(int(bool(setting.head))),
        "ECHODRAFT_LIVE_FLAGS": str(live_flags),
    }
    features += COMPILED * (setting.drafter == "triton")
    with data_parallel(model, *COMMON, *method, *arguments, env=env, features=features) as ours:
        yield Pair(plain, ours, setting, live_flags)


def widths_of(server):
    return [*map(int, start_line(server).split("verify widths ")[1].split(",")[0].split("/"))]


def test_the_self_check_passes_every_width(pair):
    assert len(widths_of(pair.ours)) > 3
    assert pair.ours.log.count("the self-check passed") == 1


def test_parity(pair):
    _, bodies, expected = parity_reference(pair.plain, 2)
    # Under that head SGLang returns the states of the layers that the head reads.
    ignore = ["hidden_states"] * (pair.setting.head == "EAGLE3")
    with counting(pair.ours) as counts:
        parity.assert_parity(pair.ours, bodies, expected, ignore=ignore)
    assert_drafts_went_both_ways(counts, at_least=2 * len(bodies))


def test_soak(pair):
    clients, expected = soak_reference(pair.plain, 100, 100)
    with counting(pair.ours) as counts:
        steps = soak_steps(pair.ours, pair.plain, clients, expected)
    assert_drafts_went_both_ways(counts, at_least=3 * len(clients))
    assert_every_kind_of_step(steps, decodes=pair.setting.head is None)


@pytest.mark.parametrize("rank", [0, 1])
def test_live_flags_reach_the_busy_rank_and_the_idle_one(pair, rank):
    def widest(flags):
        set_live_flags(pair.live_flags, flags)
        return max(widths_of_a_copy(pair.ours, pair.plain, rank))

    try:
        assert widest("ECHODRAFT_MAX_DRAFT=0") == 1
        assert widest("ECHODRAFT_TOKEN_COST=0.001") > 5
        assert 2 < widest("ECHODRAFT_TOKEN_COST=0.001\nECHODRAFT_MAX_DRAFT=4") <= 5
        assert widest("ECHODRAFT_TOKEN_COST=2") == 1
    finally:
        set_live_flags(pair.live_flags, "#")


@slow
def test_two_ranks_in_each_group_plan_by_measured_costs_and_survive_a_recapture(plain_server):
    """The second rank of a group drafts and draws otherwise, and has an erratic clock."""
    model, plain = plain_server("qwen3")
    env = MEASURED | CHECKED | {"SGLANG_CPU_OMP_THREADS_BIND": "0|1|0|1"}
    with data_parallel(model, *NGRAM, "--tp-size", 4, env=env, features=("uneven_ranks",)) as ours:
        clients, expected = soak_reference(plain, 24, 24)
        soak.assert_soak(ours, clients, expected)
        update = {"model_path": model, "recapture_cuda_graph": True}
        with ours.recording("release") as released:
            assert ours.call("/update_weights_from_disk", update)["success"]
            ours.generate([3], 4, routed_dp_rank=1)  # the idle ranks must capture and time too
        assert max(widths_of_a_copy(ours, plain, 1)) > 1
        assert {each["width"] for each in released} == {*widths_of(ours)}


@slow
def test_with_no_graphs_the_ranks_pad_their_steps(plain_server):
    model, plain = plain_server("mla")
    with data_parallel(model, *NGRAM, env=CHECKED, features=("mla",), graphs=False) as ours:
        steps = soak_steps(ours, plain, *soak_reference(plain, 48, 48))
    assert_every_kind_of_step(steps, graphs=False)


@slow
def test_a_fixed_width_admits_no_more_than_the_all_to_all_takes(plain_server):
    model, plain = plain_server("qwen3")
    env = {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "24", "ECHODRAFT_TRIM": "0"}
    arguments = "--moe-a2a-backend", "deepep", "--speculative-num-draft-tokens", 8
    with data_parallel(model, *NGRAM, *arguments, env=env) as ours:
        steps = soak_steps(ours, plain, *soak_reference(plain, 24, 24))
        assert "admits 3 running requests" in ours.log
        assert max(each["batch_size"] for each in ours.records("capture")) == 3
    assert max(each["requests"] for step in steps for each in step if each["width"] == 8) == 3


@slow
def test_saturated_ranks_take_decode_steps(plain_server):
    model, plain = plain_server("mla")
    env = MEASURED | {"RIG_STEP_SECONDS": "0.0001,0.01"}
    with data_parallel(model, *NGRAM, env=env, features=("mla", "priced")) as ours:
        clients, expected = soak_reference(plain, 100, 100)
        with recording_steps(ours) as steps:
            soak.assert_soak(ours, clients, expected, at_once=100)
    widths = [
        first["width"] for first, last in steps if "EXTEND" not in (first["mode"], last["mode"])
    ]
    assert widths.count(1) > 0.8 * len(widths)


@slow
@pytest.mark.parametrize("head", [None, "EAGLE3"])
def test_no_step_or_graph_exceeds_what_the_all_to_all_takes(plain_server, tmp_path, head):
    """This model has no experts, so SGLang needs no library for the all-to-all that it is given."""
    model, plain = plain_server("qwen3")
    method = as_arguments(head_options(head, model, tmp_path)) if head else NGRAM
    env = {"SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK": "48", "ECHODRAFT_TOKEN_COST": "0.001"}
    env["ECHODRAFT_JOINT"] = str(int(bool(head)))
    with data_parallel(model, *method, "--moe-a2a-backend", "deepep", env=env) as ours:
        clients, expected = soak_reference(plain, 48, 48)
        soak_steps(ours, plain, clients, expected)
        graphs = [each["width"] * each["batch_size"] for each in ours.records("capture")]
        passes = ours.records("pass")
    verified = [each for each in passes if each["mode"] == "TARGET_VERIFY"]
    assert max(graphs) == 48
    assert 24 <= max(each["width"] * each["requests"] for each in verified) <= 48
    assert max(each["width"] for each in verified) == 16


@slow
@pytest.mark.parametrize("exchanges", [True, False], ids=["votes", "no exchange"])
def test_a_disaggregated_decode_server_drafts_beside_an_idle_rank(plain_server, exchanges):
    """As in the recipes, only an all-to-all would join the ranks, and no rows are gathered.

    SGLang's fake transfer leaves the KV as it is, so the reference is such a server too.
    """
    model, _ = plain_server("qwen3")
    decoding = (
        *("--disaggregation-mode", "decode", "--disaggregation-transfer-backend", "fake"),
        *("--disaggregation-decode-retraction-backup", "cpu_tensor"),
        *("--moe-a2a-backend", "deepep", "--moe-dense-tp-size", 1, "--enable-dp-lm-head"),
    )
    options = {"env": {"SGLANG_SCHEDULER_SKIP_ALL_GATHER": str(int(not exchanges))}}
    options["features"] = "no_prefill_server", "ungathered"
    request = functools.partial(
        SGLang.generate, prompt=[3, 4], max_new_tokens=60, bootstrap_room=1, rid="a"
    )
    with data_parallel(model, *decoding, **options) as plain:
        expected = request(plain, sampling={"ignore_eos": True})
    with data_parallel(model, *NGRAM, *decoding, **options) as server:
        ours, line = request(server, sampling={"ignore_eos": True}), start_line(server)
    assert ours["output_ids"] == expected["output_ids"]
    assert ours["meta_info"]["spec_num_correct_drafts"] > 10
    # The default of 12 is lowered to a width that divides the 128 rows that DeepEP takes.
    assert ("fixed verify width 8 (with SGLANG_SCHEDULER_SKIP" in line) != exchanges
    assert ("can be slower" in line) != exchanges
