"""Small requests that differ only in their numbers. What `infer` works out for one holds for all, so it is kept."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter

from modelpool.runtime.batching.pool import Pool
from modelpool.runtime.core.servable import ServableHandle
from modelpool.runtime.core.specs import MethodSpec
from modelpool.runtime.core.values import converted
from modelpool.service.dialects.call import Call, Headers, count_values
from modelpool.service.dialects.outlines import ReplyWriter, stack
from modelpool.service.inference.infer import MANY_VALUES
from modelpool.service.inference.state import Service
from modelpool.service.observers.record import Group, Record


class Alike:
    """`make_call` gives a Call for any one of the requests. It is asked again for each version that answers them."""

    def __init__(self, service: Service, make_call: Callable[[], Call]) -> None:
        self._repository, self._make_call = service.repository, make_call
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
        loaded = model.loaded(version)
        if loaded is None or traced or model.router or not isinstance(pool := loaded.servable, Pool):
            return
        if (method := pool.info.method(method_name)) is not self._method:
            self._decode_for(loaded)
        call, most = self._call, pool.most_at_once(self._first)
        deadline = records[0].started + call.timeout_within(pool.limits.timeout)
        for start in range(0, len(numbers), most) if most else ():
            started, count = perf_counter(), len(batch := numbers[start : start + most])
            inputs = (stacked := stack(self._first, batch)) and converted(stacked)
            outputs = inputs and pool.run_at_once(method, inputs, self._outputs, count)
            if not outputs or count_values(outputs) > MANY_VALUES or perf_counter() > deadline:
                return
            for record in records[start : start + most]:
                record.model, record.version = model.name, loaded.version
            loaded.last_used = started
            if inputs and self._keeps_details:
                group = Group(method, inputs, outputs, count, started, perf_counter())
                for index, record in enumerate(records[start : start + most]):
                    record.place, record.arrived = (group, index), record.started
            yield self._writer.write(partial(call.write_reply, loaded, method, trace_id=None), outputs, count)

    def _read_options(self) -> Call:
        call = self._make_call()
        call.read_options()
        return call

    def _decode_for(self, loaded: ServableHandle) -> None:
        call = self._read_options()
        method = call.choose(loaded)
        self._first, self._outputs = call.read_inputs(method), method.select_outputs(call.outputs)
        self._call, self._method, self._writer = call, method, ReplyWriter()
