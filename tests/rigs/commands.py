"""Run the `echodraft` command, and make the files that it takes."""

import json
import subprocess
import sys

from tests.rigs.server import engine_environment, model_path

ECHODRAFT = (sys.executable, "-m", "echodraft")


def echodraft(*arguments, env=None):
    """In a process of its own, as a user runs it."""
    command = [*ECHODRAFT, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=engine_environment(env or {})
    )


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def build_memory(folder, prompt_ids, output_ids):
    """A memory file for the test model, which holds this one request."""
    record = {"prompt_token_ids": prompt_ids, "output_token_ids": output_ids}
    log, file = write_lines(folder / "log.jsonl", [record]), folder / "memory.safetensors"
    done = echodraft("memory", "build", log, "-o", file, "--tokenizer", model_path())
    assert done.returncode == 0, done.stderr
    return file


def hook_states(env):
    """What `doctor` finds in an engine that is well: its report, and each hook's state by name."""
    done = echodraft("doctor", "--json", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    [engine] = json.loads(done.stdout)["engines"]
    return engine, {hook["target"].rpartition(".")[2]: hook["state"] for hook in engine["hooks"]}
