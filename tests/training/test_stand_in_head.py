"""The recording of a stand-in head, and the benchmark of joint drafting that reads it."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import joint, stand_in_head
from benchmarks.stand_in_head import Predictions, predictions, scored_requests
from echodraft.tools.logs.turns import Turn
from tests.texts import phrases, turns


def test_reused_kv_gives_the_predictions_of_a_fresh_pass(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(stand_in_head, "MODEL", tmp_path)
    text = phrases(60, seed=0, vocab=range(1, 50))
    prompts = text[:10], text[:25], [*text[:7], 0, 0], [0, 1], [0, 1]
    requests = [Turn(np.array(each, np.int32), text[10:20], "", 0) for each in prompts]
    recorded = predictions(requests, tmp_path / "head.npz")
    for index, turn in enumerate(requests):
        logits = model(torch.tensor([[*turn.prompt, *turn.output]])).logits[0, -11:-1]
        best = logits.softmax(-1).max(-1)
        assert recorded[index].tokens.tolist() == best.indices.tolist()
        assert recorded[index].confidences == pytest.approx(best.values.tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="other text"):
        predictions(requests[1:], tmp_path / "head.npz")


def test_the_last_conversations_are_scored_as_far_as_they_fit():
    lengths = (9, 3000), (9, 3000), (9, 3000), (4000, 3000)
    requests = [Turn(np.ones(p), [1] * o, "", min(i, 2)) for i, (p, o) in enumerate(lengths)]
    assert scored_requests(requests) == [1, 2]


def test_a_head_that_is_always_right_or_never():
    requests = turns(6)
    for offset, head_alone in (0, 1 + joint.HEAD_STEPS), (5000, 1):
        recorded = {
            index: Predictions(np.array(requests[index].output) + offset, np.ones(200, np.float32))
            for index in (3, 5)
        }
        rates = joint.measure(requests, recorded)["tokens_per_step"]
        assert rates["head"] == pytest.approx(head_alone, rel=0.01)
        assert rates["merge"] > rates["switch"] > rates["head"]
