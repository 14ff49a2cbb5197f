"""Which dialect each inference route speaks."""

import re
from functools import lru_cache

from modelpool.service.codecs.call import Call, Target
from modelpool.service.codecs.native import NativeCall
from modelpool.service.codecs.v1 import V1Call
from modelpool.service.codecs.v2 import V2Call

_MODEL = r"models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_ROUTES: list[tuple[re.Pattern[str], type[Call]]] = [
    (re.compile(r"(?:/models/(?P<model>[^/]+))?/predict"), NativeCall),
    (re.compile(f"/v2/{_MODEL}/infer"), V2Call),
    (re.compile(f"/v1/{_MODEL}:predict"), V1Call),
    (re.compile("/invocations"), V1Call),
]
_UNSUPPORTED = re.compile(
    r"/v2/(?:models/.+/)?(?P<v2>systemsharedmemory|cudasharedmemory|logging|trace(?=/setting)|generate(?:_stream)?$).*"
    r"|/v1/models/[^/]+(?:/(?P<labels>labels)/.*|(?:/versions/[^/]+)?:(?P<v1>explain|classify|regress))"
)


def unsupported_feature(path: str) -> str | None:
    """The name of the part of another server's API that a path belongs to, if we lack it."""
    found = _UNSUPPORTED.fullmatch(path)
    return found[found.lastindex or 0] if found else None


@lru_cache(maxsize=512)
def match_route(path: str) -> tuple[type[Call], Target] | None:
    for pattern, dialect in _ROUTES:
        if found := pattern.fullmatch(path):
            return dialect, Target(**found.groupdict())
    return None
