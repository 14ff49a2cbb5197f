"""The one inference path: bytes, decode, validate, queue, run, encode, bytes."""

import asyncio
from itertools import pairwise
from time import perf_counter

from modelpool.runtime.errors import ConflictError, DeadlineExceededError, TooLargeError
from modelpool.runtime.pool.pool import Pool
from modelpool.runtime.pool.queue import Job
from modelpool.runtime.specs import Values
from modelpool.runtime.tracing import assemble, new_trace_id
from modelpool.service.codecs.call import Call, Message, Target
from modelpool.service.compression import asks_for_compression, compress
from modelpool.service.errors import CallerLeftError
from modelpool.service.exchange import Exchange
from modelpool.service.http import WHOLE_REQUEST
from modelpool.service.state import Service
from modelpool.service.traces import Sampler, StoredTrace

# Past this many bytes, decoding or encoding could hold up the event loop.
_LARGE = 256 * 1024
_STAGES = ("decode", "queue", "run", "encode")


async def infer(service: Service, exchange: Exchange, dialect: type[Call], target: Target) -> None:
    if target.model is not None and WHOLE_REQUEST not in exchange.scope:
        _refuse_early_if_full(service, exchange, target)
    body = await service.uploads.read(exchange)
    message = Message(target, exchange.scope["query_string"], exchange.headers, body, service.settings.max_body)
    arrived, large = perf_counter(), len(body) > _LARGE
    call = await asyncio.to_thread(dialect, message) if large else dialect(message)
    del message, body
    model = service.repository.model(call.model)
    exchange.model = model.name
    with model.loaded(call.version) or await model.find(call.version, call.timeout) as deployment:
        pool = deployment.pool
        method = pool.program.method(call.method)
        if large:
            pool.check_room()
        inputs = await asyncio.to_thread(call.read_inputs, method) if large else call.read_inputs(method)
        timeout = pool.model.options.timeout
        if call.timeout is not None and call.timeout < timeout:
            timeout = call.timeout
        job = Job(method.name, inputs, method.select_outputs(call.outputs), arrived + timeout, bool(call.trace))
        try:
            if service.sampler.rate and call.trace is None and service.sampler.picks():
                outputs = await _answer_sampled(service.sampler, pool, job, exchange)
            else:
                outputs = await (job.answer if pool.submit(job) else _answer_unless_caller_leaves(job, exchange))
        except DeadlineExceededError:
            whose = "the request's timeout" if timeout == call.timeout else "the model's timeout (--timeout)"
            raise DeadlineExceededError(f"no answer within {whose} of {timeout:g} seconds") from None
        if call.by_row:
            outputs = pool.rows_first(job, outputs)
    if call.trace:
        call.trace_id = new_trace_id()
    if _is_large(outputs):
        headers, body = await asyncio.to_thread(call.write_reply, deployment.name, deployment.version, method, outputs)
    else:
        headers, body = call.write_reply(deployment.name, deployment.version, method, outputs)
    if job.profile is not None:
        marks = (arrived, job.queued_at, job.started_at, job.ended_at, perf_counter())
        stages = [(name, end - start) for name, (start, end) in zip(_STAGES, pairwise(marks), strict=True)]
        facts = call.trace_id or new_trace_id(), (deployment.name, deployment.version, method.name), stages, job.profile
        service.traces.add(await asyncio.to_thread(lambda: StoredTrace.of(assemble(*facts))))
        if call.trace_id:
            headers.append((b"x-trace-id", call.trace_id.encode()))
    if (coding := exchange.headers.get(b"accept-encoding")) and asks_for_compression(coding):
        body = await asyncio.to_thread(compress, body, coding) if len(body) > _LARGE // 16 else compress(body, coding)
        headers += [(b"content-encoding", coding), (b"vary", b"accept-encoding")]
    if (cycle := exchange.scope.get(WHOLE_REQUEST)) and cycle.reply_at_once(headers + exchange.reply_headers, body):
        exchange.status = 200
    else:
        await exchange.reply(200, headers, body)


def _refuse_early_if_full(service: Service, exchange: Exchange, target: Target) -> None:
    """Before the body is read, when the path names the model."""
    if (model := service.repository.models.get(target.model or "")) and (deployment := model.loaded(target.version)):
        exchange.model = model.name
        deployment.pool.check_room()


async def _answer_sampled(sampler: Sampler, pool: Pool, job: Job, exchange: Exchange) -> Values:
    """The caller asked for no trace, so one that can't be made is no reason to fail."""
    sampler.busy = job.traced = True
    try:
        pool.submit(job)
        return await _answer_unless_caller_leaves(job, exchange)
    except (ConflictError, TooLargeError):
        job.traced, job.size = False, 0
        pool.submit(job)
        return await _answer_unless_caller_leaves(job, exchange)
    finally:
        sampler.busy = False


async def _answer_unless_caller_leaves(job: Job, exchange: Exchange) -> Values:
    async def watch() -> None:
        # With the body read, the only message left to come is a disconnect.
        await exchange.receive()
        if not job.answer.done():
            job.answer.set_exception(CallerLeftError())

    watcher = asyncio.create_task(watch())
    try:
        return await job.answer
    finally:
        watcher.cancel()


def _is_large(outputs: Values) -> bool:
    size = 0
    for value in outputs.values():
        size += len(value) * 256 if type(value) is list else getattr(value, "nbytes", 0)
    return size > _LARGE
