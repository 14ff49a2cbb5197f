"""The one inference path: bytes, decode, validate, queue, run, encode, bytes."""

import asyncio
from time import perf_counter

from modelpool.runtime.errors import DeadlineExceededError
from modelpool.runtime.pool.queue import Job
from modelpool.runtime.specs import Values
from modelpool.service.codecs.call import Call, Message, Target
from modelpool.service.errors import CallerLeftError
from modelpool.service.exchange import Exchange
from modelpool.service.state import Service

# Past this many bytes, decoding or encoding could hold up the event loop.
_LARGE = 256 * 1024


async def infer(service: Service, exchange: Exchange, dialect: type[Call], target: Target) -> None:
    limit = service.settings.max_body
    message = Message(target, exchange.scope["query_string"], exchange.headers, await exchange.read_body(limit), limit)
    arrived, large = perf_counter(), len(message.body) > _LARGE
    call = await asyncio.to_thread(dialect, message) if large else dialect(message)
    del message
    with service.repository.model(call.model).find(call.version) as deployment:
        pool = deployment.pool
        method = pool.program.method(call.method)
        inputs = await asyncio.to_thread(call.read_inputs, method) if large else call.read_inputs(method)
        timeout = pool.model.options.timeout
        if call.timeout is not None and call.timeout < timeout:
            timeout = call.timeout
        job = Job(method.name, inputs, method.select_outputs(call.outputs), arrived + timeout)
        try:
            outputs = await (job.answer if pool.submit(job) else _answer_unless_caller_leaves(job, exchange))
        except DeadlineExceededError:
            whose = "the request's timeout" if timeout == call.timeout else "the model's timeout (--timeout)"
            raise DeadlineExceededError(f"no answer within {whose} of {timeout:g} seconds") from None
    if _is_large(outputs):
        headers, body = await asyncio.to_thread(call.write_reply, deployment.name, deployment.version, method, outputs)
    else:
        headers, body = call.write_reply(deployment.name, deployment.version, method, outputs)
    await exchange.reply(200, headers, body)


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
