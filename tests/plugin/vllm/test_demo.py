"""`echodraft demo` on real vLLM."""

from tests.rigs import demo, vllm
from tests.rigs.tiny_demo import CONTEXT, check_demo, save_model, save_the_imports


def test_the_demo(tmp_path, monkeypatch):
    """With no graphs, vLLM refuses adaptive verification, as it does on some GPUs."""
    save_the_imports(monkeypatch, "vllm", vllm)
    rig = demo.Rig((), (*vllm.SMALL, "--max-model-len", str(CONTEXT)), vllm.RIG_ENV | vllm.FORK)
    report = check_demo(rig, save_model(tmp_path), ["suffix 8"])
    assert "suffix 32 did not start here, so it is left out." in report["notes"]
