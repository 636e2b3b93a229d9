import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from echodraft import DraftConfig, Drafter
from echodraft.drafting.memory_file import MemoryFileError, read_memory_file
from tests.rigs.commands import write_lines
from tests.rigs.server import model_path
from tests.texts import CHAT, WORDS, draft_for

# Written by the first release. It must never be written again.
VERSION_1 = Path(__file__).parents[2] / "fixtures" / "memory-v1.safetensors"
FRESH = {"messages": [{"role": "user", "content": "fox"}, {"role": "assistant", "content": WORDS}]}


@pytest.fixture
def build(tmp_path, invoke, tokenizer):
    def build(records, *options):
        log = write_lines(tmp_path / "log", records)
        return invoke("memory", "build", log, "-o", build.file, "--tokenizer", tokenizer, *options)

    build.file = tmp_path / "memory.safetensors"
    return build


def test_build_inspect_and_replay_warm(build, invoke, tokenizer, tmp_path, monkeypatch):
    built = json.loads(build([FRESH, FRESH], "--json").stdout)
    info = json.loads(invoke("memory", "info", build.file, "--json").stdout)
    assert (info["requests"], info["tokens"], info["format_version"]) == (2, 30, 1)
    assert info | {"notes": None, "log": None} == built | {"notes": None, "log": None}

    replay = "replay", write_lines(tmp_path / "log", [FRESH]), "--tokenizer", tokenizer, "--json"
    cold = json.loads(invoke(*replay).stdout)
    monkeypatch.setenv("ECHODRAFT_MEMORY_FILE", str(build.file))
    warm = json.loads(invoke(*replay).stdout)
    assert cold["results"][0]["tokens_per_step"] < 1.2 < 3 < warm["results"][0]["tokens_per_step"]
    assert warm["launch"]["vllm"].startswith(f"ECHODRAFT_MEMORY_FILE={build.file} ")


def test_only_the_latest_outputs_and_the_ends_of_their_prompts_are_kept(build):
    records = [{"input_ids": [n] * 40 + [0] * 16, "output_ids": [n] * 5} for n in range(1, 5)]
    assert "The latest were kept" in build(records, "--max-tokens", 12).stdout
    requests = read_memory_file(build.file).preload.requests()
    assert [(p.tolist(), o.tolist()) for p, o in requests] == [([0] * 16, [n] * 5) for n in (3, 4)]


@pytest.mark.parametrize("memory_mb", [0.05, 1, 100])
def test_a_version_1_file_opens_whole_under_any_size(invoke, encode, memory_mb):
    assert invoke("memory", "info", VERSION_1, "--tokenizer", model_path()).exit_code == 0
    preload = read_memory_file(VERSION_1).preload
    assert [(p.tolist(), o.tolist()) for p, o in preload.requests()] == [
        (encode("Say the rhyme."), encode(" Red sky at night, a sailor's delight.")),
        (encode("Count."), encode(" One, two, three.")),
    ]
    drafter = Drafter(DraftConfig(memory_mb=memory_mb, token_cost=0), _preload=preload)
    assert draft_for(drafter, encode("Say the rhyme. Red sky")).tokens[:3] == encode(" at night,")


def test_no_truncation_and_no_flipped_bit_changes_what_is_read(tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "file"
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(MemoryFileError, match="truncated"):
            read_memory_file(path)
    name = data.index(b"HuggingFaceTB")  # only people read the tokenizer's name
    for index in (*range(name), *range(data.index(b'"', name), len(data))):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        with pytest.raises(MemoryFileError):
            read_memory_file(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": "2"}, "format version 2, which is newer"),
        ({"format": "pt"}, "not an echodraft memory file"),
        ({"sha256": "0"}, "do not match their checksum"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(invoke, tmp_path, changes, cause):
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        metadata = file.metadata() | changes
    safetensors.numpy.save_file(safetensors.numpy.load_file(VERSION_1), tmp_path / "file", metadata)
    result = invoke("memory", "info", tmp_path / "file")
    assert result.exit_code == 2
    assert cause in result.stderr


def test_another_tokenizer_is_refused(invoke, tokenizer, tmp_path):
    log = write_lines(tmp_path / "log", [CHAT])
    for command in ("memory", "info", VERSION_1), ("replay", log, "--memory", VERSION_1):
        result = invoke(*command, "--tokenizer", tokenizer)
        assert result.exit_code == 2
        assert "built for another tokenizer: HuggingFaceTB/SmolLM2" in result.stderr


def test_a_failed_build_leaves_the_old_file_and_nothing_else(build, tmp_path, monkeypatch):
    build([CHAT])
    before, files = build.file.read_bytes(), set(tmp_path.iterdir())
    assert "line 2" in build([FRESH, {}]).stderr
    assert "has token id 999" in build([{"input_ids": [1], "output_ids": [999]}]).stderr
    assert "it is the log" in build([FRESH], "-o", tmp_path / "log").stderr

    def full(_descriptor):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", full)
    result = build([FRESH])
    assert (result.exit_code, "No space left" in result.stderr) == (2, True)
    assert (build.file.read_bytes(), set(tmp_path.iterdir())) == (before, files)


@pytest.mark.parametrize(("before", "after"), [(0o600, 0o600), (0o644, 0o600), (0o640, 0o640)])
def test_the_file_is_private_unless_its_owner_opened_it_to_a_group(build, before, after):
    build([CHAT, CHAT])
    assert build.file.stat().st_mode & 0o777 == 0o600
    build.file.chmod(before)
    build([FRESH])
    assert build.file.stat().st_mode & 0o777 == after
    assert np.array_equal(read_memory_file(build.file).preload.lengths[:, 1], [15])


def test_a_tenants_text_is_left_out_unless_it_is_asked_for(build):
    def outputs():
        return [output.tolist() for _, output in read_memory_file(build.file).preload.requests()]

    scopes = {}, {"cache_salt": "a"}, {"extra_key": "b"}, {"cache_salt": ""}
    records = [{"input_ids": [9], "output_ids": [n]} | scope for n, scope in enumerate(scopes)]
    assert "left out (see --include-salted): 2." in build(records).stdout
    assert outputs() == [[0], [3]]
    result = build(records[1:3])
    assert (result.exit_code, "add --include-salted" in result.stderr) == (2, True)
    assert outputs() == [[0], [3]]
    assert "every tenant may draft" in build(records, "--include-salted").stdout
    assert outputs() == [[0], [1], [2], [3]]


@pytest.mark.parametrize("kind", ["F8_E4M3", "BF16", "F32"])
def test_a_tensor_of_another_type_is_refused(invoke, tmp_path, kind):
    data = VERSION_1.read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + size])
    header["tokens"]["dtype"] = kind
    header["tokens"]["shape"][0] *= {"F8_E4M3": 4, "BF16": 2, "F32": 1}[kind]
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + data[8 + size :])
    result = invoke("memory", "info", tmp_path / "file")
    assert (result.exit_code, f"its tokens are {kind}" in result.stderr) == (2, True)


def test_long_names(build, invoke, tmp_path):
    assert build([FRESH], "-o", tmp_path / ("x" * 255)).exit_code == 0
    path = tmp_path / ("x" * 300)
    results = build([FRESH], "-o", path), build([FRESH], "--tokenizer", path)
    for result in *results, invoke("memory", "info", path):
        assert (result.exit_code, "x" * 300 in result.stderr) == (2, True)
