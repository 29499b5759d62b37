"""Against protobuf's own parser and serializer."""

import random

from draftwire.v1.draft_pb2 import ProposeRequest
from draftwire.v1.target_pb2 import VerifyResponse
from draftwire_gateway.workers.hidden_states import HiddenStateBuffer
from draftwire_gateway.workers.wire import parse_verify_response, serialize_propose_request

SIZES = [0, 1, 127, 128, 16383, 16384, 70_000]  # Around each length of a varint.


def test_a_response_parses_as_protobuf_parses_it_and_its_rows_are_views():
    rng = random.Random(0)
    for _ in range(100):
        whole = VerifyResponse(batch_id=rng.getrandbits(64), timings={"compute_seconds": 0.5})
        for size in rng.choices(SIZES, k=rng.randrange(4)):
            aux_hidden_states = {"start": rng.randrange(300), "rows": rng.randbytes(size)}
            whole.results.add(
                token_ids=[1, 70_000],
                logprobs=[{"logprob": -1}],
                aux_hidden_states=aux_hidden_states,
            )
        response, rows = parse_verify_response(raw := whole.SerializeToString())
        assert all(each.obj is raw for each in rows if each)
        for result, view in zip(response.results, rows, strict=True):
            assert not result.aux_hidden_states.rows
            result.aux_hidden_states.rows = bytes(view)
        assert response == whole


def test_a_spliced_request_is_the_one_that_protobuf_would_write():
    rng = random.Random(0)
    for _ in range(100):
        request, whole = (ProposeRequest(batch_id=7, released_sequence_ids=[3]) for _ in range(2))
        parts = [[rng.randbytes(n) for n in rng.choices(SIZES, k=i)] for i in range(3)]
        for start, rows in enumerate(parts):
            request.items.add(node_budget=2, aux_hidden_states={"start": start})
            whole.items.add(
                node_budget=2, aux_hidden_states={"start": start, "rows": b"".join(rows)}
            )
        assert ProposeRequest.FromString(serialize_propose_request(request, parts)) == whole


def test_rows_that_wait_do_not_keep_a_much_larger_message_alive():
    buffer, message = HiddenStateBuffer(row_bytes=2), memoryview(bytes(range(20)))
    buffer.add(1, 0, message[:16])
    buffer.add(2, 0, message[16:])
    buffer.copy_leftovers()
    assert buffer.rows_for(1, 1, 2)[0].obj is message.obj
    assert [(type(row), row) for row in buffer.rows_for(2, 2, 3)] == [(bytes, b"\x12\x13")]
