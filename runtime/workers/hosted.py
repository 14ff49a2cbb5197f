"""The model inside a worker."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, TypeAlias, cast

from modelpool.runtime.core.errors import DeadlineExceededError, EngineError, LoadError
from modelpool.runtime.core.job import Outcome
from modelpool.runtime.core.phases import Phases
from modelpool.runtime.core.rows import slice_rows
from modelpool.runtime.core.specs import Values
from modelpool.runtime.engines import Engine
from modelpool.runtime.engines.contract import EngineState, LoadOptions, WorkerModel
from modelpool.runtime.engines.faults import failing_as
from modelpool.runtime.system.allocator import trim_allocator
from modelpool.runtime.workers.channel import Channel, dumps
from modelpool.runtime.workers.journal import Journal

Calls: TypeAlias = tuple[str, Values, Sequence[str], Sequence[int]]
"""A job's method, inputs, outputs and parts."""
_SECONDS_IN_A_MESSAGE = 0.01
_TIMER_SLACK = 0.001


class HostedModel:
    channel: Channel
    journal: Journal

    def __init__(self, engine: Engine, path: Path, options: LoadOptions) -> None:
        self._phases = Phases()
        with self._phases("import"), failing_as(LoadError, f"{engine.name} is installed, but can't be imported"):
            module = engine.import_module()
        self._model = module.load(path, options, self._phases)
        self._runner = self._model.runner()
        self.plan, self.prepare, self.trace = self._model.plan, self._model.prepare, self._runner.trace
        self.clear_intermediates, self.crossing = self._runner.clear_intermediates, self._model.crossing
        self.draws_at_random = self._model.draws_at_random
        self._loans: dict[int, EngineState] = {}

    def describe(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The model's attributes, and how long it took to load."""
        names = ("shares_weights", "batching", "example", "keeps_no_state", "may_wait", "has_one_worker", "handler")
        mappings = {"methods": dict(self._model.methods), "properties": dict(self._model.properties)}
        return mappings | {name: getattr(self._model, name) for name in names}, self._phases.milliseconds

    def run(self, method: str, inputs: Values, outputs: Sequence[str]) -> Values:
        results = self._runner.run(method, inputs, outputs)
        return {name: results[name] for name in outputs} if outputs else results

    def lend(self, loan: int) -> None:
        self._loans[loan] = cast(WorkerModel, self._model).new_state()

    def run_on_loan(self, loan: int, method: str, inputs: Values, outputs: Sequence[str]) -> tuple[Values, int]:
        """Also gives the state's bytes."""
        if (state := self._loans.get(loan)) is None:
            raise EngineError("the state was lost when the engine's worker process ended")
        return state.run(method, inputs, outputs), state.size()

    def take_back(self, loan: int) -> None:
        self._loans.pop(loan, None)

    def run_each(self, all_calls: Sequence[Calls]) -> None:
        """Stops early if asked, or once the first callers have waited long enough for their answers."""
        (journal := self.journal).rewind()
        runner, last_start = self._runner, perf_counter() + _SECONDS_IN_A_MESSAGE
        for method, merged, outputs, parts in all_calls:
            for inputs in slice_rows(merged, parts) if parts else [merged]:
                started = perf_counter()
                try:
                    outcome: Outcome = runner.run(method, inputs, outputs)
                except Exception as error:  # noqa: BLE001 - handed to its own caller
                    outcome = error
                journal.write((started, outcome, ended := perf_counter(), runner.step_ends))
                if journal.is_asked_to_stop() or ended > last_start:
                    return

    def overlap(self) -> None:
        """From now on, starts each of a handler's calls as it comes, and sends its outcome as it ends."""
        handler, connection, running = cast(Any, self._model), self.channel.connection, set()

        async def answer(number: int, method: str, inputs: Values, outputs: Sequence[str], deadline: float) -> None:
            task, started = cast(asyncio.Task[None], asyncio.current_task()), perf_counter()
            timer, step_ends = handler.loop.call_later(deadline - started, task.cancel), dict[str, float]()
            try:
                outcome: Outcome = await handler.call(method, inputs, outputs, step_ends)
            except Exception as error:  # noqa: BLE001 - handed to its own caller
                outcome = error
            timer.cancel()
            if (ended := perf_counter()) > deadline - _TIMER_SLACK:
                outcome = DeadlineExceededError("the handler didn't answer before the deadline")
            connection.send_bytes(dumps((number, (started, outcome, ended, step_ends))))

        def receive() -> None:
            if (call := connection.recv()) is None:
                self.shrink()
            else:
                running.add(task := handler.loop.create_task(answer(*call)))
                task.add_done_callback(running.discard)

        handler.loop.add_reader(connection.fileno(), receive)
        try:
            handler.loop.run_forever()
        finally:  # the user's code has stopped the loop
            os._exit(1)

    def shrink(self) -> None:
        self._runner.shrink()
        if self._runner is not self._model:  # type: ignore[comparison-overlap]
            self._model.shrink()
        trim_allocator()
