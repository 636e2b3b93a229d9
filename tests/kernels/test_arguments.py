"""numpy and torch values in every public argument, and copies of the Triton backend."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch

from echodraft import DraftConfig, Drafter
from echodraft.verify import decide
from tests.rigs import copies
from tests.texts import draft_for

_TORCH_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TORCH_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"]


def kinds(codes, torch_names):
    """Each makes a scalar of a number, and an array of a list."""
    makers = {np.dtype(code).type.__name__: np.dtype(code).type for code in codes}
    makers["0-d array"] = partial(np.array, dtype=codes[0])
    for name in torch_names:
        makers[f"torch.{name}"] = partial(torch.tensor, dtype=getattr(torch, name))
    return [pytest.param(make, id=name) for name, make in makers.items()]


INTEGERS = kinds(np.typecodes["AllInteger"], _TORCH_INTEGERS)
FLOATS = [
    *kinds(np.typecodes["Float"], _TORCH_FLOATS),
    pytest.param(lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True), id="grad"),
]
TEXT = [1, 2, 3] * 9


def small(backend="host"):
    return Drafter(DraftConfig(max_draft_tokens=2, memory_mb=0.01), backend)


def assert_same_settings(make, **settings):
    config = DraftConfig(**{name: make(value) for name, value in settings.items()})
    assert repr(dataclasses.astuple(config)) == repr(dataclasses.astuple(DraftConfig(**settings)))


@pytest.mark.parametrize("make", INTEGERS)
def test_integer_settings(make):
    assert_same_settings(make, max_draft_tokens=127, token_cost=1, memory_mb=127, vocab_size=127)
    assert draft_for(small(), TEXT, token_cost=make(0), max_tokens=make(1)).tokens == [1]
    assert draft_for(small(), TEXT, token_cost=make(2)).tokens == []


@pytest.mark.parametrize("make", FLOATS)
def test_real_settings(make):
    assert_same_settings(make, token_cost=0.25, memory_mb=64.0)
    assert draft_for(small(), TEXT, token_cost=make(0.25)).tokens == [1, 2]
    assert draft_for(small(), TEXT, token_cost=make(4.0)).tokens == []
    with pytest.raises(ValueError, match="max_draft_tokens must be an integer"):
        DraftConfig(max_draft_tokens=make(2.0))
    with pytest.raises(ValueError, match="token ids"):
        small().start(0, make([1.0]))


@pytest.mark.parametrize(
    "value",
    [
        *(make(True) for make in (np.bool_, torch.tensor)),
        *(make(1j) for make in (np.complex64, torch.tensor)),
        *(make([1, 2]) for make in (np.array, torch.tensor)),
        torch.tensor(1, device="meta"),
        pytest.param(10**400, id="huge"),
    ],
    ids=repr,
)
@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(DraftConfig)])
def test_what_is_no_setting_is_named(field, value):
    with pytest.raises(ValueError, match=field):
        DraftConfig(**{field: value})


@pytest.mark.parametrize("make", INTEGERS)
def test_request_ids_and_token_ids(make):
    drafter = small()
    drafter.start(make(5), make(TEXT))
    drafter.extend(make(5), [make(1), 2])
    drafter.extend(make(5), (make(3), 1))
    for request_ids in [5], [make(5)], make([5]):
        assert drafter.propose(request_ids)[0].tokens == [2, 3]
    with pytest.raises(ValueError, match="list of ids"):
        drafter.propose(make(5))
    drafter.finish(make(5))
    drafter.start(5, [])


def test_the_triton_backend_takes_the_same_values():
    drafts = []
    for backend in "host", "triton":
        config = DraftConfig(max_draft_tokens=np.uint8(2), memory_mb=np.float16(0.125))
        drafter = Drafter(config, np.str_(backend))
        drafter.start(torch.tensor(5), torch.tensor(TEXT, dtype=torch.uint8), np.str_("scope"))
        drafter.extend(np.int8(5), [np.uint64(1), torch.tensor(2), np.int8(3), torch.tensor([1])])
        drafts += drafter.propose([5], token_cost=np.uint8(0), max_tokens=np.uint64(1))
    assert drafts[0].tokens == [2]
    assert drafts[0] == drafts[1]


@pytest.mark.parametrize("make", FLOATS)
@pytest.mark.parametrize("depth", [0, 1, 2], ids=["whole", "rows", "scalars"])
def test_a_round_on_any_floats(make, depth):
    def convert(values, depth=depth):
        if depth and isinstance(values, list):
            return [convert(value, depth - 1) for value in values]
        return make(values)

    p, q = [[0.5, 0.25, 0.25]] * 2, [[0.25, 0.5, 0.25]] * 2
    result = decide(convert(p), convert(q), [0, 1], convert([0.75, 0.5]), convert([0.0, 0.75]))
    assert (result.emitted, result.accepted) == ((0, 0), 1)


@pytest.mark.parametrize("make", INTEGERS)
def test_a_round_on_any_integers(make):
    for drafts in make([1, 0]), [make(1), 0]:
        result = decide(make([[0, 1], [1, 0]]), None, drafts, make([0, 0]), make([0, 0]))
        assert repr(result.emitted) == "(1, 0)"


@pytest.mark.parametrize("way", copies.WAYS)
def test_a_copy_of_the_triton_backend(way):
    copies.check_independent(way, "triton")
