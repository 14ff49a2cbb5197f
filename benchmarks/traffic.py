"""Requests as they leave an ingress: each with a body of its own, and its own ids."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from random import Random

from benchmarks.wire import Message

_MOST_REQUESTS, _MOST_BYTES = 20_000, 64 * 2**20
_SHARE_TRACED = 0.01
_FROM_THE_CLIENT = {"User-Agent": "python-requests/2.32", "Accept-Encoding": "gzip, deflate"}


def ingress_headers(random: Random) -> dict[str, str]:
    flags = "01" if random.random() < _SHARE_TRACED else "00"
    return {
        "X-Request-Id": random.randbytes(16).hex(),
        "traceparent": f"00-{random.randbytes(16).hex()}-{random.randbytes(8).hex()}-{flags}",
        "X-Forwarded-For": f"198.51.100.{random.randrange(256)}",
    }


def through_an_ingress(messages: Sequence[Message], count: int) -> Iterator[Message]:
    random = Random(0)
    for body, headers in islice(cycle(messages), count):
        yield body, headers | ingress_headers(random)


def for_wrk(host: str, path: str, messages: Sequence[Message]) -> Iterator[bytes]:
    count = max(len(messages), min(_MOST_REQUESTS, _MOST_BYTES // len(messages[0][0])))
    for body, headers in through_an_ingress(messages, count):
        fields = {"Host": host, **_FROM_THE_CLIENT, **headers, "Content-Length": len(body)}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), "", ""]
        request = "\r\n".join(lines).encode() + body
        yield b"%d\n%b" % (len(request), request)
