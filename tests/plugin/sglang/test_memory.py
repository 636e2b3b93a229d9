"""What the shared server remembers, for whom, and its external corpora."""

import pytest

from tests.plugin.sglang.prompts import PROSE, drafted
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
    cold = accepted(server)
    assert accepted(server) > max(2 * cold, TOKENS / 2)
    server.flush()
    assert accepted(server) < TOKENS / 3


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_one_tenants_secret_is_never_drafted_for_another(server, encode, field):
    secret = set(encode(SECRET))
    for _ in range(2):
        assert SECRET in server.generate(TELL, TOKENS, **{field: "alice"})["text"]

    def drafts_for(**fields):
        with server.recording() as steps:
            server.generate(f"{ASK} is{SECRET[:6]}.{ASK}", 14, **fields)
        return set(drafted(steps)) & secret - set(encode(SECRET[:6]))

    assert not drafts_for(**{field: "bob"})
    assert not drafts_for()
    assert drafts_for(**{field: "alice"})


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
