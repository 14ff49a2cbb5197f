"""W17: SmolLM2-135M at float32, streamed through OpenAI's chat route, beside llama.cpp's own server."""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from random import Random
from statistics import median

from benchmarks import ROOT
from benchmarks.contenders import LISTEN
from benchmarks.environments import environment, modelpool_packages
from benchmarks.process import HOST, Server
from benchmarks.race import Entrant, started
from benchmarks.text_and_images import JSON, exported, gguf_of, llama

MODEL, ROUTE, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "/v1/chat/completions", 64
_SUBJECTS = [
    "the sea",
    "a city at night",
    "bread",
    "old trains",
    "a long winter",
    "bees",
    "the moon",
    "a lost key",
    "rivers",
    "chess",
]
_FORMS = ("Write a long story about {}.", "Explain in great detail all that you know of {}, step by step.")
_OURS = partial(environment, "genai", modelpool_packages(extras="[genai]"))


def body(seed: int, **options: object) -> bytes:
    """No two prompts begin alike, past the template's own words."""
    random = Random(seed)
    text = f"Task {seed}. {random.choice(_FORMS).format(random.choice(_SUBJECTS))}"
    fields = {"model": "chat", "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": TOKENS}
    return json.dumps(fields | options).encode()


def stream(server: Server, seed: int, leave: bool = False) -> tuple[float, int]:
    """The milliseconds to its first text, and its tokens."""
    with closing(http.client.HTTPConnection(HOST, server.port, timeout=300)) as connection:
        sent, first, tokens = time.perf_counter(), 0.0, 0
        connection.request("POST", ROUTE, body(seed, stream=True, stream_options={"include_usage": True}), JSON)
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                part = json.loads(line[6:])
                if not first and part["choices"] and part["choices"][0]["delta"].get("content"):
                    first = (time.perf_counter() - sent) * 1e3
                tokens = (part.get("usage") or {}).get("completion_tokens", tokens)
            if first and leave:
                break
    return first, tokens


def streams(server: Server, seeds: range, at_once: int) -> tuple[float, float]:
    """Tokens a second in all, and the median milliseconds to a first text."""
    with ThreadPoolExecutor(at_once) as threads:
        began = time.perf_counter()
        firsts, tokens = zip(*threads.map(partial(stream, server), seeds), strict=True)
    return sum(tokens) / (time.perf_counter() - began), median(firsts)


def entrants() -> dict[str, Entrant]:
    ours = f"{{bin}}/modelpool serve --port {{port}} chat={exported(MODEL)} {ROOT}/service/demo/digits.onnx"
    theirs = f"{{bin}}/llama-server {LISTEN} -m {gguf_of(MODEL)} --offline --log-disable "
    theirs += "-t 2 -np 8 -c 4096 -ctk f32 -ctv f32"
    return {
        "modelpool": Entrant(_OURS, ours, ROUTE, bytes),
        "llama.cpp": Entrant(partial(llama, MODEL), theirs, ROUTE, bytes),
    }


def run(runs: int) -> dict[str, list[dict]]:
    results, texts = {name: [] for name in entrants()}, set()
    for turn in range(runs):
        for name, entrant in Random(turn).sample([*entrants().items()], len(results)):
            with started(entrant) as server:
                texts.add(
                    json.loads(server.first_answer(ROUTE, (body(0, max_tokens=16), JSON)))["choices"][0]["message"][
                        "content"
                    ]
                )
                (one, first), (eight, _) = streams(server, range(1, 5), 1), streams(server, range(5, 21), 8)
                results[name].append({"rps": one, "eight": eight, "first_ms": first, "pss_mb": server.pss_mb()})
            print(f"{name}: {one:.1f} and {eight:.1f} tokens a second", file=sys.stderr)
    assert len(texts) == 1, texts
    return results


def beside_and_after() -> None:
    """A small model's latency beside four streams, and memory after a thousand streams have been dropped."""
    with started(entrants()["modelpool"]) as server, ThreadPoolExecutor(4) as threads:
        server.first_answer(ROUTE, (body(0), JSON))
        example, times = (server.answer("/models/digits/example"), JSON), []
        beside = threads.submit(streams, server, range(1, 13), 4)
        while not beside.done():
            sent = time.perf_counter()
            server.answer("/predict", example)
            times.append((time.perf_counter() - sent) * 1e3)
            time.sleep(0.01)
        print(f"beside four streams: p50 {median(times):.1f} ms, where a step takes {4e3 / beside.result()[0]:.1f}")
        for start, count in ((100, 100), (200, 1000)):
            list(threads.map(partial(stream, server, leave=True), range(start, start + count)))
            server.settle()
            print(f"after {count} dropped streams: {server.pss_mb():.0f} MB")


if __name__ == "__main__":
    beside_and_after()
