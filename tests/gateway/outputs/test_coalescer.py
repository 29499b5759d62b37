import asyncio

from draftwire.v1.gateway_pb2 import GenerateResponse
from draftwire_gateway.outputs.coalescer import Coalescer, Destination, Events


def chunk(token, **fields):
    return GenerateResponse(
        chunk={"token_ids": [token], "text": "x", "text_offset": token, **fields}
    )


def test_rounds_are_joined_only_while_they_wait_and_nothing_overtakes_them():
    async def send():
        coalescer, destination = Coalescer(), Destination(Events(), 0)
        coalescer.send_soon(destination, chunk(0))
        first = await destination.events.get()
        coalescer.send_soon(destination, chunk(1, reasoning="a"))
        coalescer.send_soon(destination, chunk(2, reasoning="b"))
        coalescer.send(destination, chunk(3, drafted_tokens=1))
        return [first, destination.events.get_nowait(), destination.events.get_nowait()]

    joined = chunk(1, token_ids=[1, 2], text="xx", reasoning="ab")
    assert asyncio.run(send()) == [chunk(0), joined, chunk(3, drafted_tokens=1)]
