"""What the shared server remembers, for whom, and its external corpora."""

import pytest

from tests.plugin.sglang.prompts import PROSE, drafted, start_line
from tests.rigs.server import RefusalError

SECRET = " zebra quartz ninety violin harbor maple"
LEAD = "The password is"
TELL = f"{LEAD}{SECRET}. {LEAD}{SECRET}. {LEAD}{SECRET}. The"
ASK = "A note on the desk says this. The password"
TOKENS = 32


def accepted(server, **fields):
    info = server.generate(PROSE, TOKENS, **fields)["meta_info"]
    return info["spec_num_correct_drafts"]


def test_the_memory_serves_later_requests_until_it_is_flushed(server):
    cold = accepted(server, cache_salt="alice")
    assert accepted(server, cache_salt="alice") > max(2 * cold, TOKENS / 2)
    server.flush()
    assert accepted(server, cache_salt="alice") < TOKENS / 3


@pytest.mark.parametrize(
    "fields",
    [{}, {"rid": "chosen", "session_id": "chosen", "extra_key": "chosen"}],
    ids=["nothing in common", "ids in common"],
)
def test_a_request_with_no_salt_is_not_drafted_from_a_strangers_answer(server, fields):
    assert "requests with no cache_salt are kept apart" in start_line(server)
    first, second = (server.generate(PROSE, TOKENS, **fields)["meta_info"] for _ in range(2))
    assert second["spec_verify_ct"] == pytest.approx(first["spec_verify_ct"], abs=2)
    assert second["spec_verify_ct"] > 2 / 3 * TOKENS


def test_the_choices_of_one_request_draft_from_each_other(server):
    """Four requests run at once, so the fifth choice begins when the others have ended."""
    choices = server.generate(PROSE, TOKENS, {"n": 5})
    first, *_, last = sorted(each["meta_info"]["spec_num_correct_drafts"] for each in choices)
    assert first < TOKENS / 3 < TOKENS / 2 < last
    assert accepted(server) < TOKENS / 3


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_one_tenants_secret_is_never_drafted_for_another(server, encode, field):
    secret, alice = set(encode(SECRET)), {"cache_salt": "alice", "extra_key": "alice"}
    for _ in range(2):
        assert SECRET in server.generate(TELL, TOKENS, **alice)["text"]

    def drafts_for(**fields):
        with server.recording() as steps:
            server.generate(f"{ASK} is{SECRET[:6]}.{ASK}", 14, **fields)
        return set(drafted(steps)) & secret - set(encode(SECRET[:6]))

    assert not drafts_for(**alice | {field: "bob"})
    assert not drafts_for()
    assert drafts_for(**alice)


def add_corpus(server, corpus_id, *documents):
    return server.call("/add_external_corpus", {"corpus_id": corpus_id, "documents": documents})


def corpora(server):
    return server.call("/list_external_corpora")["corpus_token_counts"]


def test_the_corpus_named_at_start_up_is_loaded(server):
    [(path, tokens)] = corpora(server).items()
    assert path.endswith("documents.jsonl")
    assert tokens > 10


def test_a_corpus_votes_until_it_is_removed(server, plain):
    expected = plain.generate(PROSE, TOKENS)
    added = add_corpus(server, "rivers", "Something else.", PROSE + expected["text"])
    assert corpora(server)["rivers"] == added["loaded_token_count"]
    server.flush()  # clears the memory, not the corpora
    answer = server.generate(PROSE, TOKENS, cache_salt="anyone")
    assert answer["output_ids"] == expected["output_ids"]
    assert answer["meta_info"]["spec_num_correct_drafts"] > TOKENS / 2

    assert server.call("/remove_external_corpus", {"corpus_id": "rivers"})["success"]
    server.flush()
    assert "rivers" not in corpora(server)
    assert accepted(server) < TOKENS / 3


def test_a_refused_corpus_names_the_cause_and_changes_nothing(server):
    add_corpus(server, "first", " word" * 1200)
    before = corpora(server)
    for corpus_id, text, cause in [
        ("first", "Again.", "already exists"),
        ("second", " word" * 1200, "max-tokens 2000"),
        ("third", "", "is empty"),
    ]:
        with pytest.raises(RefusalError, match=cause):
            add_corpus(server, corpus_id, text)
    assert corpora(server) == before
    server.call("/remove_external_corpus", {"corpus_id": "first"})
