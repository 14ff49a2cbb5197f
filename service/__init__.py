"""The HTTP service. Names are imported on first use, so that a client loads no server and no engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modelpool.service.client import Client, Prediction
    from modelpool.service.errors import ForbiddenError, UnauthorizedError, UnreachableError
    from modelpool.service.server.app import create_app
    from modelpool.service.settings import Settings

__all__ = ["Client", "ForbiddenError", "Prediction", "Settings", "UnauthorizedError", "UnreachableError", "create_app"]
_MODULES = {"Client": "client", "Prediction": "client", "Settings": "settings", "create_app": "server.app"}
_MODULES |= dict.fromkeys(("ForbiddenError", "UnauthorizedError", "UnreachableError"), "errors")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
