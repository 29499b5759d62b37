import asyncio

from draftwire.v1.gateway_pb2 import GenerateResponse
from draftwire_gateway.outputs.coalescer import Coalescer, Events, Outlet


def chunk(token, **fields):
    return GenerateResponse(
        chunk={"token_ids": [token], "text": "x", "text_offset": token, **fields}
    )


def test_rounds_are_joined_only_while_they_wait_and_nothing_overtakes_them():
    async def send():
        coalescer, outlet = Coalescer(), Outlet(Events(), 0)
        coalescer.send_soon(outlet, chunk(0))
        first = await outlet.events.get()
        coalescer.send_soon(outlet, chunk(1, reasoning="a"))
        coalescer.send_soon(outlet, chunk(2, reasoning="b"))
        coalescer.send(outlet, chunk(3, drafted_tokens=1))
        return [first, outlet.events.get_nowait(), outlet.events.get_nowait()]

    joined = chunk(1, token_ids=[1, 2], text="xx", reasoning="ab")
    assert asyncio.run(send()) == [chunk(0), joined, chunk(3, drafted_tokens=1)]
