import gzip
import hashlib
import json
import shutil
import subprocess
from dataclasses import replace

import pytest

from training.build_traces import RECIPES, main
from training.clones import Source

ANSWERS = "data/spec_bench/model_answer/vicuna-7b-v1.3-vanilla-float16-temp-0.0.jsonl"
OUTPUTS = "results/Meta-Llama-3.1-8B-Instruct-Turbo/model_outputs.json"


def chat(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def call(arguments):
    return [{"content": None, "role": "assistant", "tool_calls": [{"arguments": arguments}]}]


# For each trace: the files of each source, and the conversations that they give.
CASES = {
    "spec-bench": (
        [
            {"data/spec_bench/question.jsonl": lines({"question_id": 7, "turns": ["a", "c"]})},
            {
                ANSWERS: lines(
                    {"question_id": 3, "choices": [{"turns": ["not asked"]}]},
                    {"question_id": 7, "choices": [{"turns": ["b", "café"]}]},
                )
            },
        ],
        [chat("a", "b", "c", "café")],
    ),
    "chat": (
        [{OUTPUTS: json.dumps([{"instruction": f"q{n}", "output": f"a{n}"} for n in range(5)])}],
        [chat("q0", "a0"), chat("q4", "a4"), chat("q2", "a2")],
    ),
    "coding-agent": (
        [
            {
                "swebench_results/notes.md": "no trajectory",
                "swebench_results/run/one.traj.json": json.dumps(
                    {"messages": [{"cost": 1, "role": "user", "content": "x\n@pytest.fixture"}]}
                ),
            }
        ],
        [chat("x\n@pytest.fixture")],
    ),
    "tool-agent": (
        [
            {
                "historical_trajectories/gpt-4o-airline.json": json.dumps(
                    [
                        {"task_id": 0, "trial": 1, "traj": call("to a.b@mail.test, now")},
                        {"task_id": 0, "trial": 2, "traj": chat("a late trial")},
                        {"task_id": 1, "trial": 0, "traj": chat("an odd task")},
                    ]
                )
            }
        ],
        [call("to user@example.com, now")],
    ),
}


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    git = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add", "--no-gpg-sign"]):
        subprocess.run([*git, *command], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture
def pin(tmp_path, monkeypatch):
    """Point a recipe at made-up repositories. Returns the trace that it should give."""

    def pin(name, repositories=None, **changes):
        sources = [
            Source(f"owner/{index}", commit(tmp_path / f"owner/{index}", files))
            for index, files in enumerate(repositories or CASES[name][0])
        ]
        trace = lines(*({"messages": messages} for messages in CASES[name][1])).encode()
        fields = {"sources": sources, "sha256": hashlib.sha256(trace).hexdigest()} | changes
        monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], **fields))
        return trace

    return pin


def build(root, name):
    main([str(root), str(root / "out"), "--only", name])
    return gzip.decompress((root / "out" / f"{name}.jsonl.gz").read_bytes())


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_builds_its_trace(tmp_path, pin, name):
    expected = pin(name)
    assert build(tmp_path, name) == expected


def test_later_commits_in_a_clone_change_nothing(tmp_path, pin):
    expected = pin("chat")
    commit(tmp_path / "owner/0", {OUTPUTS: "[]"})
    assert build(tmp_path, "chat") == expected


def test_a_missing_clone_gets_the_command_that_makes_it(tmp_path, pin):
    pin("chat")
    shutil.rmtree(tmp_path / "owner")
    with pytest.raises(SystemExit, match=r"git clone https://github\.com/owner/0 "):
        build(tmp_path, "chat")


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("chat", {"sources": [Source("owner/0", "1" * 40)]}, "not a clone with revision 1{40}"),
        ("chat", {"repositories": [{"other": ""}]}, f"lacks {OUTPUTS} at revision"),
        ("coding-agent", {"repositories": [{"other": ""}]}, "lacks swebench_results/ at revision"),
        ("chat", {"sha256": "0" * 64}, "SHA-256 is [0-9a-f]{64}, but .* has 0{64}"),
    ],
)
def test_a_wrong_source_is_named_and_nothing_is_written(tmp_path, pin, name, fault, message):
    pin(name, **fault)
    with pytest.raises(SystemExit, match=f"Cannot build {name}: .*{message}"):
        build(tmp_path, name)
    assert not (tmp_path / "out").exists()
