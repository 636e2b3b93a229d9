import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from echodraft.tools.cli import app
from tests.texts import WORDS

TOY = ("--", sys.executable, Path(__file__).parents[2] / "rigs" / "toy_server.py")


@pytest.fixture(autouse=True)
def _small_memory(monkeypatch):
    for name in os.environ:
        if name.startswith("ECHODRAFT"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ECHODRAFT_MEMORY_MB", "1")


@pytest.fixture
def invoke():
    return lambda *arguments: CliRunner().invoke(app, [*map(str, arguments)])


@pytest.fixture
def tokenizer(tmp_path):
    """One token a word. The truncation is there to be ignored."""
    vocab = {word: index for index, word in enumerate(["?", *WORDS.split()])}
    words = Tokenizer(models.WordLevel(vocab, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    words.enable_truncation(4)
    words.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """What the toy servers wrote down. None of their processes may outlive the test."""
    monkeypatch.setenv("TOY_NOTES", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("echodraft.tools.ab.launch._STOP_SECONDS", 2)

    def notes(name):
        path = tmp_path / name
        return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    yield notes
    for pid in notes("processes"):
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
