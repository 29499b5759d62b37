import asyncio

from draftwire.worker.outbox import Outbox, StepReply

REPLIES = [StepReply(None, number, 0) for number in range(3)]


def test_replies_that_are_ready_are_taken_in_order():
    async def take():
        outbox = Outbox()
        taking = asyncio.create_task(outbox.take())
        await asyncio.to_thread(outbox.put, REPLIES[0])
        first = await taking
        await asyncio.to_thread(lambda: [outbox.put(each) for each in REPLIES[1:]])
        return first, await outbox.take()

    assert asyncio.run(take()) == (REPLIES[:1], REPLIES[1:])


def test_a_step_may_end_after_the_event_loop_has():
    async def make():
        return Outbox()

    outbox = asyncio.run(make())
    outbox.put(REPLIES[0])
    assert asyncio.run(outbox.take()) == REPLIES[:1]
