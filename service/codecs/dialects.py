"""Which dialect each inference route speaks."""

import re
from functools import lru_cache

from modelpool.service.codecs.call import Call, Target
from modelpool.service.codecs.native import NativeCall

_ROUTES: list[tuple[re.Pattern[str], type[Call]]] = [
    (re.compile(r"(?:/models/(?P<model>[^/]+))?/predict"), NativeCall),
]


@lru_cache(maxsize=512)
def match_route(path: str) -> tuple[type[Call], Target] | None:
    for pattern, dialect in _ROUTES:
        if found := pattern.fullmatch(path):
            return dialect, Target(**found.groupdict())
    return None
