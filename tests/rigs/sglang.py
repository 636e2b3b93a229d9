"""The real `sglang.launch_server` on the CPU rig."""

import json
import sys
from contextlib import contextmanager

from tests.rigs.server import Server, model_path

NGRAM = ("--speculative-algorithm", "NGRAM")
NO_GRAPHS = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
ON_CPU = ("--device", "cpu", "--attention-backend", "torch_native")
SMALL = (
    *("--dtype", "float32", "--mem-fraction-static", "0.7", "--skip-server-warmup"),
    *("--max-total-tokens", "8192", "--max-running-requests", "4"),
)
CPU_ENV = {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"}


def _body(prompt, max_new_tokens, sampling, fields):
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    params = {"temperature": 0, "max_new_tokens": max_new_tokens, **(sampling or {})}
    return {"text" if is_text else "input_ids": prompt, "sampling_params": params, **fields}


class SGLang(Server):
    """`features` are the rig's optional stand-ins. Later arguments replace the defaults."""

    def __init__(self, *arguments, env=None, features=(), model=None):
        command = [
            sys.executable,
            "-m",
            "sglang.launch_server",
            "--model-path",
            model or model_path(),
        ]
        rig = {**CPU_ENV, "RIG_FEATURES": ",".join(("attention", *features))}
        super().__init__(
            [*command, *ON_CPU, *NO_GRAPHS, *SMALL, *arguments], rig | (env or {}), "/model_info"
        )

    def generate(self, prompt, max_new_tokens, sampling=None, **fields):
        """Greedy `/generate` for a text, a list of ids, or a list of either."""
        return self.call("/generate", _body(prompt, max_new_tokens, sampling, fields))

    def stream(self, prompt, max_new_tokens, sampling=None, **fields):
        """The same, as the events of a stream. Each holds all of its request's output so far."""
        body = _body(prompt, max_new_tokens, sampling, {**fields, "stream": True})
        with self.open("/generate", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def records(self, kind):
        """What the rig's `recorder` and `graphs` have logged so far."""
        marker = f"RIG {kind} "
        lines = (line for line in self.log.splitlines() if marker in line)
        return [json.loads(line.partition(marker)[2]) for line in lines]

    @contextmanager
    def recording(self, kind="verify"):
        """Yields a list, which on exit holds the records that were logged meanwhile."""
        before, records = len(self.records(kind)), []
        yield records
        records += self.records(kind)[before:]

    def flush(self):
        self.call("/flush_cache?timeout=60", {})
