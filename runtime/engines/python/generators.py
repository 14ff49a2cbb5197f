"""The generators of a handler that yields, between one result and the next."""

import pickle
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import Any

from modelpool.runtime.core.errors import EngineError
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines.python.parameters import UserFunction
from modelpool.runtime.engines.python.protocol import STATE
from modelpool.runtime.engines.python.results import as_outputs

_ENDED = object()


@dataclass
class _Open:
    state: dict[str, Any] | None
    generator: Any = None
    is_running: bool = True


class Generators:
    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self._open: dict[int, _Open] = {}

    async def begin(self, number: int, making: Awaitable[Any], state: dict[str, Any] | None) -> Values:
        """Gives the first result. The server closes every number that it has begun."""
        self._open[number] = one = _Open(state)
        one.generator = await making
        return await self.next(number)

    async def next(self, number: int) -> Values:
        if (one := self._open.get(number)) is None:
            raise EngineError("the stream was lost when the handler's worker process ended")
        function, one.is_running = self._function, True
        try:
            result = await function.run(partial(anext if function.is_async else next, one.generator, _ENDED))
        finally:
            one.is_running = False
            if number not in self._open:  # it was closed meanwhile
                await self._stop(one)
        if result is _ENDED:
            return {} if one.state is None else {STATE: pickle.dumps(one.state)}
        return as_outputs(function.checked(result))

    async def close(self, number: int) -> Values:
        if (one := self._open.pop(number, None)) and not one.is_running:
            await self._stop(one)
        return {}

    async def _stop(self, one: _Open) -> None:
        await self._function.run(one.generator.aclose if self._function.is_async else one.generator.close)
