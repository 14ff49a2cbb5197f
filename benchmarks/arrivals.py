"""Requests that arrive at a fixed rate, whether or not earlier ones have been answered. wrk can't do that."""

import asyncio
import re
from collections import defaultdict
from time import perf_counter

import uvloop

from benchmarks.process import HOST
from benchmarks.wire import Message


def at_fixed_rate(port: int, path: str, message: Message, rate: float, seconds: int) -> dict[str, list[float]]:
    """The seconds that each reply took, by its status. `/healthz` is probed meanwhile, under its own name."""
    body, headers = message
    fields = "".join(f"{name}: {value}\r\n" for name, value in {**headers, "Content-Length": len(body)}.items())
    request = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\n{fields}\r\n".encode() + body
    probe = f"GET /healthz HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()
    times, idle, writers = defaultdict(list), [], []

    async def send(content: bytes, due: float) -> None:
        if not idle:
            idle.append(await asyncio.open_connection(HOST, port))
            writers.append(idle[-1][1])
        reader, writer = idle.pop()
        writer.write(content)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        times["healthz" if content is probe else head[9:12].decode()].append(perf_counter() - due)
        await writer.drain()
        idle.append((reader, writer))

    async def main() -> None:
        started, tasks = perf_counter(), []
        for index in range(int(rate * seconds)):
            due = started + index / rate
            await asyncio.sleep(max(0, due - perf_counter()))
            tasks.append(asyncio.create_task(send(request, due)))
            if index % 20 == 0:
                tasks.append(asyncio.create_task(send(probe, due)))
        for task in tasks:
            task.cancel()
        for writer in writers:
            writer.transport.abort()

    uvloop.run(main())
    return times
