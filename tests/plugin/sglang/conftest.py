"""The two servers that the suite shares, and this process's own view of SGLang."""

import json
import os

import pytest

from tests.rigs.server import LOOPBACK, model_path
from tests.rigs.sglang import CPU_ENV, NGRAM, SGLang

# SGLang reads these when it is imported.
os.environ.update(LOOPBACK | CPU_ENV)

from tests.plugin.sglang.prompts import CONTEXT_LENGTH, SHARED, STARTUP_DOCUMENT


@pytest.fixture(scope="session")
def encode():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{model_path()}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids


@pytest.fixture(scope="session")
def plain():
    """No speculation, with the plugin installed."""
    with SGLang(*SHARED, "--context-length", CONTEXT_LENGTH) as server:
        yield server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """As on an accelerator: overlap scheduling and graphs are on. Our flags have their defaults."""
    corpus = tmp_path_factory.mktemp("corpus") / "documents.jsonl"
    corpus.write_text(json.dumps(STARTUP_DOCUMENT) + "\n")
    arguments = (
        *("--context-length", CONTEXT_LENGTH, "--chunked-prefill-size", 128),
        *("--cuda-graph-bs-decode", 1, 2, 4, "--enable-metrics", "--decode-log-interval", 1),
        *("--speculative-ngram-external-corpus-path", corpus),
        *("--speculative-ngram-external-sam-budget", 4),
        *("--speculative-ngram-external-corpus-max-tokens", 2000),
    )
    with SGLang(*NGRAM, *SHARED, *arguments, features=("overlap", "graphs", "recorder")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.flush()
    return shared_server
