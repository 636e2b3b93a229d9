"""Which of SGLang's requests may draft from each other."""

from array import array

from sglang.srt.managers.req import Req
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.session.session_controller import Session

from echodraft.drafting.scopes import Throwaway
from echodraft.plugin.sglang.features.scope import mark_choices, scope_of


def request(params=None, **fields):
    return Req("r", "", array("q", [1]), params or SamplingParams(), **fields)


def test_salt_key_and_adapter_each_set_a_shared_scope(configure):
    callers = [
        {},
        {"cache_salt": "ab"},
        {"extra_key": "ab"},
        {"lora_id": "ab"},
        {"extra_key": "a", "lora_id": "b"},  # SGLang joins these two
        {"cache_salt": "a", "extra_key": "b"},
    ]
    scopes = [scope_of(request(**fields), share=True) for fields in 2 * callers]
    assert len(set(scopes)) == len(callers)
    with_image = request(cache_salt="ab")
    with_image.cache_salt = "rewritten for its images"
    assert scope_of(with_image, share=False) == scopes[1]


def test_a_request_with_no_salt_shares_only_with_its_choices_and_its_session(configure):
    def choices():
        params = SamplingParams(sampling_seed=1, custom_params={"echodraft_choices": "guess"})
        return [request(mark_choices(SamplingParams.for_sample, params, i)) for i in range(3)]

    def turns():
        session = Session(0, "the same id")
        return [request(session=session) for _ in range(2)]

    retracted = request()
    groups = [request()], [retracted, retracted], choices(), choices(), turns(), turns()
    scopes = [{scope_of(each, share=False) for each in group} for group in groups]
    assert [*map(len, scopes)] == [1] * len(groups)
    assert len(set.union(*scopes)) == len(groups)
    assert {*map(type, set.union(*scopes))} == {Throwaway}
