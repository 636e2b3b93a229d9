import json

import pytest

from patches.series import run
from tests.release.serving import PROMPTS, TOKENS
from tests.rigs.environment import VENVS
from tests.rigs.server import model_path

GREEDY = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer

path, tokens, *prompts = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
inputs = [AutoTokenizer.from_pretrained(path)(text, return_tensors="pt") for text in prompts]
outputs = [model.generate(**x, max_new_tokens=int(tokens), do_sample=False) for x in inputs]
print(json.dumps([output[0, -int(tokens) :].tolist() for output in outputs]))
"""


@pytest.fixture(scope="session")
def reference():
    """Transformers' greedy tokens for each prompt."""
    python = VENVS / "sglang/bin/python"
    return json.loads(run(python, "-c", GREEDY, model_path(), TOKENS, *PROMPTS))
