"""A server that cannot do what was asked stops, and says why."""

import pytest

from tests.rigs.server import StartupError
from tests.rigs.sglang import NGRAM, SGLang


def log_of_failure(*arguments, **options):
    with pytest.raises(StartupError) as failure, SGLang(*arguments, **options):
        pass
    return str(failure.value)


@pytest.fixture
def future_release(tmp_path):
    """An environment in which SGLang's metadata gives another version."""
    (tmp_path / "sglang-9.0.0.dist-info").mkdir()
    (tmp_path / "sglang-9.0.0.dist-info/METADATA").write_text("Name: sglang\nVersion: 9.0.0\n")
    return {"PYTHONPATH": str(tmp_path)}


def test_a_bad_flag():
    log = log_of_failure(*NGRAM, env={"ECHODRAFT_TRIM": "sometimes"}, warm=True)
    assert "ECHODRAFT_TRIM='sometimes' is not valid: it takes 1/0" in log


def test_an_unsupported_release(future_release):
    assert "but this is sglang 9.0.0" in log_of_failure(*NGRAM, env=future_release, warm=True)


def test_a_hook_that_did_not_take():
    log = log_of_failure(*NGRAM, env={"ECHODRAFT_MEMORY": "1"}, features=("lost_hook",), warm=True)
    assert "cannot hook sglang.srt.speculative.spec_info.SpeculativeAlgorithm.create_worker" in log
    assert "Set ECHODRAFT=0" in log
    assert "Did you mean ECHODRAFT_MEMORY_MB?" in log


@pytest.mark.slow
def test_an_unsupported_release_configured_from_a_file(future_release, tmp_path):
    (tmp_path / "server.yaml").write_text("speculative-algorithm: NGRAM\n")
    log = log_of_failure("--config", tmp_path / "server.yaml", env=future_release)
    assert "but this is sglang 9.0.0" in log


@pytest.mark.slow
def test_an_unsupported_release_serves_without_ngram(future_release):
    with SGLang(env=future_release) as server:
        assert len(server.generate("Hello", 3)["output_ids"]) == 3


def test_a_memory_file_that_cannot_be_used(tmp_path):
    (tmp_path / "Memory").write_bytes(b"half a file")
    log = log_of_failure(*NGRAM, env={"ECHODRAFT_MEMORY_FILE": str(tmp_path / "Memory")}, warm=True)
    assert "Memory is truncated, corrupt or not a memory file" in log
    assert "Load weight" not in log
