"""Passes hidden states from the target's messages into the drafter's without parsing them.

They are most of a message's bytes, and protobuf would copy them four times. So their field is cut
out of the serialized response as a view, and spliced into the serialized request.
"""

from collections.abc import Sequence

from draftwire.hidden_states import LENGTH_PREFIXED, field_header
from draftwire.v1.common_pb2 import AuxHiddenStates
from draftwire.v1.draft_pb2 import ProposeItem, ProposeRequest
from draftwire.v1.target_pb2 import VerifyResponse, VerifyResult

Parts = Sequence[bytes | memoryview]

_VARINT = 0
_FIXED_SIZES = {1: 8, 5: 4}  # The keys are protobuf's wire types.


def parse_verify_response(raw: bytes) -> tuple[VerifyResponse, list[memoryview]]:
    """Returns the response without its results' rows of hidden states, and views of those."""
    rest, results = _cut(memoryview(raw), VerifyResponse.RESULTS_FIELD_NUMBER)
    response, hidden_states = VerifyResponse.FromString(rest), []
    for each in results:
        rest, states = _cut(each, VerifyResult.AUX_HIDDEN_STATES_FIELD_NUMBER)
        result = response.results.add()
        result.MergeFromString(rest)
        rest, rows = _cut(states[0], AuxHiddenStates.ROWS_FIELD_NUMBER) if states else (b"", [])
        result.aux_hidden_states.MergeFromString(rest)
        hidden_states.append(rows[0] if rows else memoryview(b""))
    return response, hidden_states


def serialize_propose_request(request: ProposeRequest, hidden_states: Sequence[Parts]) -> bytes:
    """Gives each item its rows of hidden states. It takes the items out of `request`."""
    items: list[bytes | memoryview] = []
    for item, rows in zip(request.items, hidden_states, strict=True):
        # A parser merges this second field into the one that has `start`.
        states = _field(
            ProposeItem.AUX_HIDDEN_STATES_FIELD_NUMBER,
            _field(AuxHiddenStates.ROWS_FIELD_NUMBER, rows),
        )
        items += _field(ProposeRequest.ITEMS_FIELD_NUMBER, [item.SerializeToString(), *states])
    request.ClearField("items")
    return b"".join([request.SerializeToString(), *items])


def _cut(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without a length-prefixed field, and that field's values."""
    kept, values, at = [], [], 0
    while (start := at) < len(message):
        tag, at = _read_varint(message, at)
        if tag & 7 in (_VARINT, LENGTH_PREFIXED):
            value, at = _read_varint(message, at)
            size = value if tag & 7 else 0
        else:
            size = _FIXED_SIZES[tag & 7]
        at += size
        if tag >> 3 == number:
            values.append(message[at - size : at])
        else:
            kept.append(message[start:at])
    return b"".join(kept), values


def _field(number: int, value: Parts) -> Parts:
    return [field_header(number, sum(map(len, value))), *value]


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := message[at]) & 0x80:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1
