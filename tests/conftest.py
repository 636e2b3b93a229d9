import pytest
from hypothesis import settings

from tests.rigs.server import model_path

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def encode():
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{model_path()}/tokenizer.json")
    return lambda text: tokenizer.encode(text).ids
