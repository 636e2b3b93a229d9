"""Start processes as forks of one that has imported an engine, which saves most of their start."""

import multiprocessing.forkserver
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

from tests.rigs.server import engine_environment


def start_fork_server(parent_module, env):
    """Returns its context. A process has one fork server, so only the first call starts one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([parent_module])
    root = str(Path(__file__).parents[2])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    with mock.patch.dict(os.environ, engine_environment(env | {"PYTHONPATH": path}), clear=True):
        multiprocessing.forkserver.ensure_running()
    return context


def _run_module(module, arguments, env, log):
    os.setsid()
    with open(log, "ab") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:] = arguments
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class ForkedCommand:
    """Like a `Popen` of `python -m module` in a new session.

    Of `env`, a variable that the engine reads as it is imported has no effect.
    """

    def __init__(self, fork_server, module, arguments, env, log):
        process = fork_server.Process(target=_run_module, args=(module, arguments, env, log))
        process.start()
        self.pid, self.wait, self.poll = process.pid, process.join, lambda: process.exitcode
