"""Small requests that differ only in their numbers. What `infer` works out for one holds for all, so it is kept."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter

from modelpool.runtime.core.servable import Servable
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.core.values import converted
from modelpool.runtime.releases.router import Answered
from modelpool.service.dialects.call import Call, Headers, count_values
from modelpool.service.dialects.outlines import ReplyWriter, stack
from modelpool.service.inference.infer import MANY_VALUES
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Group, Record


class Alike:
    """`make_call` gives a Call for any one of the requests. It is asked again for each version that answers them."""

    def __init__(self, service: Service, make_call: Callable[[], Call]) -> None:
        self._repository, self._scheduler, self._make_call = service.repository, service.scheduler, make_call
        self._keeps_details = service.keeps_details
        call = self._read_options()  # which is not kept, since it holds the parser until its inputs are read
        self._asked = call.model, call.version, call.method, call.trace
        self._method: MethodSpec | None = None

    def infer(self, records: Sequence[Record], numbers: Sequence[list[bytes]]) -> Iterator[tuple[Headers, list[bytes]]]:
        """The replies to one batch after another. It stops, or raises, at the first that can't be answered at once.

        The requests that are left go to `infer`, each for its own answer or error.
        """
        name, version, method_name, traced = self._asked
        model = self._repository.model(name)
        if (servable := model.loaded(version)) is None or traced or len(servable.methods) > 1:
            return
        if (rollout := model.rollout if version is None else None) and rollout.is_canary:
            return
        if (method := servable.method(method_name)) is not self._method:
            self._decode_for(servable)
        call, most = self._call, servable.most_at_once(self._first)
        deadline = records[0].started + call.timeout_within(servable.timeout)
        for start in range(0, len(numbers), most) if most else ():
            started, count = perf_counter(), len(batch := numbers[start : start + most])
            inputs = (stacked := stack(self._first, batch)) and converted(stacked)
            outputs = inputs and servable.run_at_once(method, inputs, self._outputs, count)
            if not outputs or count_values(outputs) > MANY_VALUES or perf_counter() > deadline:
                return
            for record in records[start : start + most]:
                record.model, record.version = model.name, servable.version
            is_shadowed = rollout is not None and self._scheduler.has_spare_capacity()
            if inputs and (is_shadowed or self._keeps_details):
                group = Group(method, inputs, outputs, count, started, perf_counter())
                for index, record in enumerate(records[start : start + most]):
                    record.place, record.arrived = (group, index), record.started
            yield self._writer.write(partial(call.write_reply, servable, method, trace_id=None), outputs, count)
            if rollout and not is_shadowed:
                rollout.skipped += int(count * rollout.settings.share + random.random())
            elif rollout:
                for record in records[start : start + most]:
                    rollout.shadow(self._scheduler, partial(self._answered, record, method))

    def _answered(self, record: Record, method: MethodSpec) -> Answered:
        values, seconds = record.values() or {}, dict(record.stages())["run"]
        return Answered(record.id.decode(), method, values["inputs"], self._outputs, {}, values["outputs"], seconds)

    def _read_options(self) -> Call:
        call = self._make_call()
        call.read_options()
        return call

    def _decode_for(self, servable: Servable) -> None:
        call = self._read_options()
        method = call.choose(servable)
        self._first, self._outputs = call.read_inputs(method), method.select_outputs(call.outputs)
        self._call, self._method, self._writer = call, method, ReplyWriter()
