"""Identifies files by their content, and the CPU by what it can do."""

import hashlib
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import xxhash


def digest(parts: Iterable[Path | bytes]) -> str:
    """Several times faster than SHA-256. It guards against accidents, not forgery."""
    whole = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, bytes):
            whole.update(xxhash.xxh3_128_digest(part))
        else:
            with part.open("rb") as file:
                whole.update(hashlib.file_digest(file, cast(Any, xxhash.xxh3_128)).digest())
    return whole.hexdigest()


@cache
def cpu_identity() -> str:
    """The CPU's name, and a digest of its instruction sets."""
    facts = {}
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        facts = dict(re.findall(r"^(model name|model|flags|Features|CPU part)\s*: (.*)", file.read(8192), re.M))
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} {digest([repr(sorted(facts.items())).encode()])[:8]}"
