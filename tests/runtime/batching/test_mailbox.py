import asyncio
import contextvars
import subprocess
import sys
from functools import partial

import uvloop

from modelpool.runtime.batching.mailbox import Mailbox

FORKED = """
import asyncio, os, time
from modelpool.runtime.batching.mailbox import Mailbox

async def main():
    mailbox.listen()
    if child:
        mailbox.post((delivered := asyncio.Event()).set)
        time.sleep(1)  # while the child's loop is free to take the wake-up
        await asyncio.wait_for(delivered.wait(), 10)
    else:
        await asyncio.sleep(1)

mailbox = Mailbox()
child = os.fork()
asyncio.run(main())
"""


async def delivered(mailbox, calls):
    mailbox.listen()
    for call in (*calls, (done := asyncio.Event()).set):
        mailbox.post(call)
    await asyncio.wait_for(done.wait(), 10)


def test_more_calls_than_the_socket_holds_arrive_in_order_on_each_new_loop():
    mailbox = Mailbox()
    for run in (uvloop.run, asyncio.run, uvloop.run):
        seen = []
        run(delivered(mailbox, [partial(seen.append, number) for number in range(20_000)]))
        assert seen == [*range(20_000)]


def test_a_call_that_raises_holds_up_no_other_and_none_sees_a_requests_variables():
    caller, seen = contextvars.ContextVar("caller", default=None), []

    async def request():
        caller.set("the first")
        await delivered(Mailbox(), [lambda: 1 / 0, lambda: seen.append(caller.get())])

    uvloop.run(request())
    assert seen == [None]


def test_a_forked_process_takes_none_of_its_parents_wake_ups():
    result = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
