"""The real `sglang.launch_server`: as it is, on the CPU rig, and on the pretend Ascend."""

import json
import secrets
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.rigs.server import Server, model_path
from tests.rigs.sglang_scheduler import UNCHECKED, fork

COMMAND = (sys.executable, "-m", "sglang.launch_server")
NGRAM = ("--speculative-algorithm", "NGRAM")
NO_GRAPHS = ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")
SMALL = (
    *("--dtype", "float32", "--mem-fraction-static", "0.7", "--skip-server-warmup"),
    *("--max-total-tokens", "8192", "--max-running-requests", "4"),
)
CPU_ENV = {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": "1"}
ASCEND_ENV = {
    "PYTHONPATH": str(Path(__file__).with_name("ascend")),
    "SGLANG_USE_CPU_ENGINE": "0",
    "TRITON_INTERPRET": "1",  # SGLang runs some of its Triton kernels on an NPU too
    "OMP_NUM_THREADS": "1",
}


def _body(prompt, max_new_tokens, sampling, fields):
    is_text = isinstance(prompt, str) or isinstance(prompt[0], str)
    params = {"temperature": 0, "max_new_tokens": max_new_tokens, **(sampling or {})}
    return {"text" if is_text else "input_ids": prompt, "sampling_params": params, **fields}


class SGLangServer(Server):
    """A server with no rig."""

    def __init__(self, *arguments, env=None):
        key = secrets.token_hex()  # SGLang serves its corpus and weight routes only with one
        super().__init__([*COMMAND, "--admin-api-key", key, *arguments], env or {}, "/model_info")
        self.headers["Authorization"] = f"Bearer {key}"

    def generate(self, prompt, max_new_tokens, sampling=None, **fields):
        """`/generate`, greedy by default, for a text, a list of ids, or a list of either."""
        return self.call("/generate", _body(prompt, max_new_tokens, sampling, fields))

    def stream(self, prompt, max_new_tokens, sampling=None, **fields):
        """The same, as the events of a stream. Each holds all of its request's output so far."""
        body = _body(prompt, max_new_tokens, sampling, {**fields, "stream": True})
        with self.open("/generate", body) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))

    def flush(self):
        self.call("/flush_cache?timeout=60", {})


class _OnRig(SGLangServer):
    """`features` are modules of `sglang_cpu_rig`. Later arguments replace the defaults.

    With `spawn`, each process starts afresh and loads the plugin itself, as in production. With
    `warm`, even the launcher is a fork, of a process that has imported SGLang for this test run's
    device. That is the quickest, but a variable that SGLang reads on import then has no effect.
    """

    def __init__(self, *arguments, env=None, features=(), spawn=False, warm=False, **options):
        assert not (spawn and warm)
        self._warm = warm
        features = features if spawn else (*features, "fork")
        command, rig = self.launch(*arguments, features=features, **options)
        super().__init__(*command[len(COMMAND) :], env=rig | UNCHECKED | (env or {}))

    def _start(self):
        if not self._warm:
            return super()._start()
        return fork(COMMAND[-1], self._command[len(COMMAND) :], self._env, self._log.name)

    @classmethod
    def launch(cls, *arguments, features=(), model=None, graphs=False):
        """The command, and the environment that it needs. Only Ascend captures with `graphs`."""
        eager = () if graphs else NO_GRAPHS
        defaults = ("--model-path", model or model_path(), *cls.DEVICE, *eager, *SMALL)
        rig = {**cls.ENV, "RIG_FEATURES": ",".join((*cls.FEATURES, *features))}
        return [*COMMAND, *defaults, *arguments], rig

    def records(self, kind):
        """What the rig's `recorder` and `graphs` have logged so far."""
        marker = f"RIG {kind} "
        lines = (line for line in self.log.splitlines() if line.startswith(marker))
        return [json.loads(line.removeprefix(marker)) for line in lines]

    @contextmanager
    def recording(self, kind="verify"):
        """Yields a list, which on exit holds the records that were logged meanwhile."""
        before, records = len(self.records(kind)), []
        yield records
        records += self.records(kind)[before:]


class SGLang(_OnRig):
    DEVICE = ("--device", "cpu", "--attention-backend", "torch_native")
    ENV = CPU_ENV
    FEATURES = ("attention", "seeds")


class SGLangOnAscend(_OnRig):
    DEVICE = ("--device", "npu")
    ENV = ASCEND_ENV
    FEATURES = ("npu_seeds",)
