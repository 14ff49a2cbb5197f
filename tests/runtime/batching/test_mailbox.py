import asyncio
from functools import partial

import uvloop

from modelpool.runtime.batching.mailbox import Mailbox


def test_calls_arrive_in_order_past_one_that_raises_and_a_full_socket():
    seen = []

    async def main():
        mailbox, done = Mailbox(), asyncio.Event()
        for call in (lambda: 1 / 0, *(partial(seen.append, number) for number in range(20_000)), done.set):
            mailbox.post(call)
        await asyncio.wait_for(done.wait(), 10)

    uvloop.run(main())
    assert seen == [*range(20_000)]
