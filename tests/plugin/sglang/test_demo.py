"""`echodraft demo` on real SGLang."""

import pytest

from tests.rigs import demo, sglang_scheduler
from tests.rigs.tiny_demo import check_demo, save_model, save_the_imports


def test_the_demo(tmp_path, monkeypatch):
    save_the_imports(monkeypatch, "sglang", sglang_scheduler)
    check_demo(demo.on_sglang(["fork"]), save_model(tmp_path), ["NGRAM 12"])


@pytest.mark.slow
def test_the_demo_on_ascend(tmp_path):
    report = check_demo(demo.on_sglang_npu(["fork"]), save_model(tmp_path), ["stock drafter"])
    assert report["device"]["type"] == "npu"
    assert any("graphs on" in line for line in report["start_up"])
