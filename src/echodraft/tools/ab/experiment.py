"""Bring each server up, warm it, and run every group on it."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from echodraft.tools.ab.client import Client, Load, Run
from echodraft.tools.ab.launch import FlagSet, Process, RunningServer, ServerError, launched
from echodraft.tools.ab.workload import Group, Request

# It repeats itself, so that the steps with drafts are warmed up too.
_WARM_UP = {"prompt": "Monday, Tuesday, Wednesday, " * 3, "max_tokens": 32, "temperature": 0}
_WARM_UP_AT_A_RATE = 32  # requests

Runs = dict[str, dict[str, list[Run]]]  # by group, then by server


class _Server(NamedTuple):
    name: str
    client: Client
    process: Process | None  # `None` for one that was already running


@dataclass(kw_only=True)
class Experiment:
    groups: Sequence[Group]
    load: Load
    command: Sequence[str]
    logs: Path
    api_key: str | None
    timeout: float
    on_progress: Callable[[float, str], None]

    def run(self, contenders: Sequence[FlagSet | RunningServer], together: bool) -> Runs:
        """Each contender is a set of flags to start the command with, or a running server.

        Servers that are up together take turns, so that a slow spell hits all alike.
        """
        self._runs: Runs = {group.name: defaultdict(list) for group in self.groups}
        self._done, self._total = 0, len(contenders) * sum(g.repeats for g in self.groups)
        numbered = list(enumerate(contenders, 1))
        for batch in [numbered] if together else [[each] for each in numbered]:
            with ExitStack() as stack:
                servers = [self._bring_up(stack, number, each) for number, each in batch]
                for group in self.groups:
                    for server in servers * group.repeats:
                        self._measure(server, group)
        return self._runs

    def _bring_up(
        self, stack: ExitStack, number: int, contender: FlagSet | RunningServer
    ) -> _Server:
        if isinstance(contender, RunningServer):
            client = Client(contender.url, self.api_key, self.timeout)
            server = _Server(contender.name, client, None)
        else:
            self._tell(f"Starting {contender.name}")
            log = self.logs / f"server-{number}.log"
            process = stack.enter_context(launched(self.command, contender, log))
            client = Client(process.url, self.api_key, self.timeout)
            server = _Server(contender.name, client, process)
        with _blaming(server):
            self._wait_for(server)
            asyncio.run(server.client.identify())
            self._tell(f"Warming up {server.name}")
            most = max(len(group.requests) for group in self.groups)
            size = min(self.load.concurrency or _WARM_UP_AT_A_RATE, most)
            self._send(server, [Request(0, _WARM_UP)] * size, Load(size))
        return server

    def _wait_for(self, server: _Server) -> None:
        deadline = time.monotonic() + self.timeout
        while server.process and not asyncio.run(server.client.is_up()):
            if (code := server.process.popen.poll()) is not None:
                raise ServerError(f"the server exited with {code} before it was ready")
            if time.monotonic() > deadline:
                raise ServerError(f"the server was not ready in {self.timeout:g} s (--timeout)")
            time.sleep(0.25)

    def _measure(self, server: _Server, group: Group) -> None:
        self._tell(f"Running {group.name} on {server.name}")
        with _blaming(server):
            # A server that was already running may have users, whose cache is not ours to flush.
            if server.process and server.client.engine == "sglang":
                asyncio.run(server.client.flush())
            run = self._send(server, group.requests, self.load)
        self._runs[group.name][server.name].append(run)
        self._done += 1

    def _send(self, server: _Server, requests: Sequence[Request], load: Load) -> Run:
        return asyncio.run(server.client.run(requests, load, secrets.token_hex()))

    def _tell(self, activity: str) -> None:
        self.on_progress(self._done / self._total, activity)


@contextmanager
def _blaming(server: _Server) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        cause = f"{server.name}: {error}"
        raise server.process.failure(cause) if server.process else ServerError(cause) from None
