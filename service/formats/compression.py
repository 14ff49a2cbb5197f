"""Decompresses request bodies and compresses replies, with gzip or deflate."""

import zlib
from collections.abc import Mapping

from modelpool.runtime.core.errors import InvalidInputError, TooLargeError, quote

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"x-gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_MOST_MEMBERS = 1024
_ONE_PACKET, _SAMPLE, _MOST_KEPT = 1400, 4096, 2 / 3


def decompress(body: bytes, coding: bytes, limit: int, flag: str = "--max-body") -> bytes:
    """Raises as soon as the decompressed size passes `limit`."""
    name = coding.decode("latin-1")
    if coding not in _WINDOW_BITS:
        raise InvalidInputError(f"expected the Content-Encoding gzip or deflate, got {quote(name)}")
    members: list[bytes] = []
    room = limit
    while body and len(members) < _MOST_MEMBERS:  # gzip files may be joined end to end
        stream = zlib.decompressobj(_WINDOW_BITS[coding])
        try:
            members.append(stream.decompress(body, room + 1))
        except zlib.error as error:
            raise InvalidInputError(f"the body is not valid {name}: {error}") from error
        if (room := room - len(members[-1])) < 0:
            raise TooLargeError(f"the body unpacks to over the limit of {limit} bytes ({flag})")
        if not stream.eof:
            raise InvalidInputError(f"the {name} body is cut short")
        body = stream.unused_data
    if body:
        raise TooLargeError(f"the {name} body has over {_MOST_MEMBERS} members")
    return b"".join(members)


def is_worth_compressing(reply: bytes, headers: Mapping[bytes, bytes]) -> bool:
    """Most clients offer codings unasked, and compressing costs more than a fast network does.

    So if `Accept-Encoding` lists several encodings, the reply is not compressed. With plain `gzip`, which Go sends,
    it is compressed only if the request was, or if a sample of it shrinks well.
    """
    if (coding := headers.get(b"accept-encoding")) not in (b"gzip", b"deflate"):
        return False
    if coding == b"deflate" or b"content-encoding" in headers:
        return True
    sample = memoryview(reply)[len(reply) // 2 :][:_SAMPLE]
    return len(reply) > _ONE_PACKET and len(zlib.compress(sample, 1)) < _MOST_KEPT * len(sample)


def compress(body: bytes, coding: bytes) -> bytes:
    return zlib.compress(body, 1, _WINDOW_BITS[coding])
