"""Servers that do the same job through their own routes, measured in turns."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import numpy as np

from benchmarks import HERE, http2
from benchmarks.process import HOST, Server, free_port, running
from benchmarks.traffic import through_an_ingress
from benchmarks.wire import Message

ENGINE_ALONE = "engine-alone"


@dataclass(frozen=True)
class Entrant:
    programs: Callable[[], Path]
    command: str
    """A template over {bin}, {servers}, {port} and {port2}, as the values of `env` are."""
    path: str
    read: Callable[[bytes], object]
    """The numbers in a reply."""
    env: dict[str, str] = field(default_factory=dict)
    messages: Sequence[Message] = ()
    """In place of the race's own."""
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Race:
    connections: int
    messages: Sequence[Message]
    expected: object
    """For the first message."""
    entrants: dict[str, Entrant]
    items: int = 1
    """In each request."""
    alone: Callable[[int], float] | None = None
    """Items a second with no server, given the seconds to take."""
    sends_each_once: bool = False
    """In place of sending them round and round, where their costs differ."""
    is_long: bool = False
    """Whether a turn takes each server over a minute, so that there is only one."""


@contextmanager
def started(entrant: Entrant):
    fields = {"bin": entrant.programs(), "servers": HERE / "servers", "port": free_port(), "port2": free_port()}
    env = {
        "PYTHONPATH": "{servers}",
        "PORT": "{port}",
        "PATH": f"{{bin}}{os.pathsep}{os.environ['PATH']}",
    } | entrant.env
    command = [word.format(**fields) for word in shlex.split(entrant.command)]
    with running(command, fields["port"], {name: value.format(**fields) for name, value in env.items()}) as server:
        server.second_port = fields["port2"]
        yield server


def send_each(server: Server, path: str, messages: Sequence[Message], connections: int) -> dict[str, float]:
    def timed(message: Message) -> float:
        sent = time.perf_counter()
        server.answer(path, message)
        return (time.perf_counter() - sent) * 1e3

    with ThreadPoolExecutor(connections) as threads:
        began = time.perf_counter()
        times = list(threads.map(timed, through_an_ingress(messages, len(messages))))
    p50, p99 = np.percentile(times, [50, 99])
    return {"requests": len(times), "seconds": time.perf_counter() - began, "p50_ms": p50, "p99_ms": p99}


def measure(race: Race, entrant: Entrant, seconds: int) -> dict[str, float]:
    messages = entrant.messages or race.messages
    with started(entrant) as server:
        grpc_url = f"http://{HOST}:{server.second_port}{entrant.path}" if "GRPC" in entrant.path else None
        reply = (
            http2.first_answer(server, grpc_url, messages[0][0])
            if grpc_url
            else server.first_answer(entrant.path, messages[0])
        )
        answer = entrant.read(reply)
        np.testing.assert_allclose(np.ravel(answer), np.ravel(race.expected), atol=entrant.tolerance, rtol=0)
        server.settle()
        if grpc_url:
            result = http2.load(server, grpc_url, messages, race.connections, seconds)
        elif race.sends_each_once:
            send_each(server, entrant.path, messages[: max(2, len(messages) // 16)], race.connections)
            result = send_each(server, entrant.path, messages, race.connections)
        else:
            server.wrk(entrant.path, messages, race.connections, 1)
            server.settle()
            result = server.wrk(entrant.path, messages, race.connections, seconds)
        if result.get("non_2xx") or result.get("socket_errors"):
            raise RuntimeError(f"requests failed under load: {result}")
        return result | {"rps": race.items * result["requests"] / result["seconds"], "pss_mb": server.pss_mb()}


def run(race: Race, names: Sequence[str] | None, runs: int, seconds: int) -> dict[str, list[dict]]:
    results = {name: [] for name in (*race.entrants, *[ENGINE_ALONE] * bool(race.alone)) if not names or name in names}
    for turn in range(1 if race.is_long else runs):
        for name in Random(turn).sample([*results], len(results)):
            one = {"rps": race.alone(seconds)} if name == ENGINE_ALONE else measure(race, race.entrants[name], seconds)
            results[name].append(one)
            print(f"{name}: {one['rps']:,.1f} a second", file=sys.stderr)
    return results
