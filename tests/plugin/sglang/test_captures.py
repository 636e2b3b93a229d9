"""Routed experts against plain decoding's. `test_parity` has hidden states."""

import pytest

from tests.plugin.sglang.prompts import SHARED
from tests.rigs.models import save_tiny_model
from tests.rigs.sglang import NGRAM, SGLang
from tests.rigs.tiny_language import prompt_ids

pytestmark = pytest.mark.slow

ARGUMENTS = *SHARED, "--enable-return-routed-experts"


def routes(server):
    prompts = [prompt_ids(40, seed) for seed in range(12)]
    answers = server.generate(prompts, 24, return_routed_experts=True)
    return [(answer["output_ids"], answer["meta_info"]["routed_experts"]) for answer in answers]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("experts"), "experts")


@pytest.fixture(scope="module")
def expected(model):
    with SGLang(*ARGUMENTS, model=model, features=("host_caches",)) as plain:
        expected = routes(plain)
    assert len({experts for _, experts in expected}) == len(expected)
    return expected


@pytest.mark.parametrize("overlap", [(), ("overlap",)], ids=["in turn", "overlap"])
def test_routed_experts_are_those_of_the_accepted_path(model, expected, overlap):
    options = {"model": model, "env": {"ECHODRAFT_TOKEN_COST": "0.03"}}
    features = "host_caches", "recorder", *overlap
    with SGLang(*NGRAM, *ARGUMENTS, features=features, **options) as server:
        assert routes(server) == expected
        steps = server.records("verify")
    assert any(step["branches"] for step in steps)
    assert any(step["overlapped"] for step in steps) == bool(overlap)
