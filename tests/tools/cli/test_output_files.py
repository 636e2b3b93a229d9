"""A command replaces only a file of its own kind, and leaves nothing else behind."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from echodraft.drafting.memory_file import read_memory_file
from echodraft.drafting.private_file import write_private_file
from echodraft.tools.cli import memory
from tests.rigs.commands import write_lines

RECORD = {"input_ids": [1], "output_ids": [2, 3]}
WRITERS = {"memory": ("memory", "build", "-o"), "plot": ("replay", "--plot")}


@pytest.fixture
def write(invoke, tokenizer, tmp_path):
    def write(writer, path, *options, records=(RECORD,)):
        log = write_lines(tmp_path / "log", records)
        return invoke(*WRITERS[writer], path, log, "--tokenizer", tokenizer, *options)

    return write


def weights(path):
    safetensors.numpy.save_file({"tokens": np.zeros(3)}, path, {"format": "pt"})


def link_to_a_log(path):
    path.symlink_to(write_lines(path.with_name("older"), [RECORD]))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (weights, "it exists and is not a"),
        (lambda path: write_lines(path, [{"format": "echodraft-memory"}]), "it exists and is not"),
        (lambda path: Image.new("RGB", (2, 2)).save(path), "it exists and is not a"),
        (lambda path: Image.new("RGB", (2, 2)).save(path, "pdf"), "it exists and is not a"),
        (link_to_a_log, "it exists and is not a"),
        (lambda path: path.symlink_to("absent"), "leads to no file"),
        (lambda path: path.symlink_to(path), "leads to no file"),
        (os.mkfifo, "a device, a pipe or a socket"),
        (os.mkdir, "it is a folder"),
    ],
)
def test_another_kind_of_file_is_refused_before_the_log_is_read(
    write, tmp_path, writer, make, cause
):
    def state():
        return path.lstat().st_ino, path.is_file() and path.read_bytes()

    make(path := tmp_path / "out.png")
    before = state()
    result = write(writer, path, records=[{"a bad": "record"}])
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert state() == before


@pytest.mark.parametrize("writer", WRITERS)
def test_an_input_is_refused_even_if_it_is_empty(write, tmp_path, writer):
    (path := tmp_path / "out.png").touch()
    os.link(path, other_name := tmp_path / "input")
    for options in [other_name], ["--chat-template", other_name]:
        assert "another input" in write(writer, path, *options).stderr


@pytest.mark.parametrize(
    ("writer", "name"), [("memory", "m"), ("plot", "a.png"), ("plot", "a.svg"), ("plot", "a.pdf")]
)
def test_an_empty_file_and_a_damaged_one_of_the_same_kind_are_replaced(
    write, tmp_path, writer, name
):
    (target := tmp_path / "target").touch()
    (link := tmp_path / name).symlink_to(target)
    assert write(writer, link).exit_code == 0
    os.truncate(target, size := target.stat().st_size - 9)
    assert write(writer, link).exit_code == 0
    assert (link.is_symlink(), target.stat().st_size > size) == (True, True)


def test_a_file_that_appears_during_the_work_is_not_replaced(write, tmp_path, monkeypatch):
    path = tmp_path / "out"
    monkeypatch.setattr(memory, "fingerprint", lambda tokenizer: str(path.write_text("notes")))
    assert (write("memory", path).exit_code, path.read_text()) == (2, "notes")


# It stops just before it would put its file in place, until it is given a line.
WRITER = """
import os, sys
from pathlib import Path
from echodraft.drafting.private_file import write_private_file
os.fsync = lambda descriptor: (print(flush=True), input())
write_private_file(Path(sys.argv[1]), b"whole")
"""


def test_the_next_run_removes_what_a_kill_left_but_not_a_running_writers_file(write, tmp_path):
    def start(name):
        command = sys.executable, "-c", WRITER, folder / name
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    (folder := tmp_path / "out").mkdir()
    with start("running") as running, start("killed") as killed:
        killed.kill()
        assert killed.wait() == -signal.SIGKILL
        assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 2
        assert write("memory", folder / "next").exit_code == 0
        running.communicate(b"\n")
    assert sorted(os.listdir(folder)) == ["next", "running"]
    assert (folder / "running").read_bytes() == b"whole"
    assert read_memory_file(folder / "next").preload.output_tokens == 2


def test_a_writer_whose_file_is_removed_before_it_is_locked_starts_again(tmp_path, monkeypatch):
    def overtaken(file, operation):
        monkeypatch.undo()
        write_private_file(tmp_path / "other", b"other")

    monkeypatch.setattr("fcntl.flock", overtaken)
    write_private_file(tmp_path / "mine", b"mine")
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {b"mine", b"other"}
