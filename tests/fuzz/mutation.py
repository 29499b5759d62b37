"""Damages a message. It goes by the descriptors, so it covers a new field from its first day."""

import math
import struct

from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError

FLOATS = [math.nan, math.inf, -math.inf, 0, -0.0, -1, 1, 1e-45, 1e-30, 0.01, 2, 100, 3e38, -3e38]
INTEGERS = [0, 1, 2, 20, 21, 31, 32, 33, 62, 63, 64, 65, 0xD800, 0x110000, 2**31, 2**32 - 1]
# No token and every token, as a mask. Then NaN, infinity and the largest numbers, as bfloat16.
PATTERNS = [b"\0\0", b"\xff\xff", *(struct.pack("<H", x) for x in (0x7F80, 0x7F7F, 0xFF7F, 0x7000))]


class Mutator:
    def __init__(self, rng, limits):
        """`limits` are the worker's own, such as its vocabulary's size."""
        self._rng = rng
        self._edges = [limit + offset for limit in limits for offset in (-1, 0, 0, 1, 40)]

    def damage(self, message):
        rng = self._rng
        if rng.random() < 0.05:
            self._flip_bits(message)
            return
        for _ in range(rng.choice([1, 1, 1, 2, 5])):
            # By field first, or the lists with many messages would take nearly every turn.
            places = {}
            for each in _messages_in(message):
                for field in each.DESCRIPTOR.fields:
                    places.setdefault(field, []).append(each)
            field = rng.choice(list(places))
            self._change(rng.choice(places[field]), field)

    def _flip_bits(self, message):
        rng, data = self._rng, bytearray(message.SerializeToString(deterministic=True))
        for _ in range(3 if data else 0):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            message.CopyFrom(type(message).FromString(bytes(data)))
        except DecodeError:  # gRPC would end the stream, and the worker would see nothing.
            return

    def _change(self, message, field):
        rng, value = self._rng, getattr(message, field.name)
        if rng.random() < 0.1:
            message.ClearField(field.name)
        elif _is_map(field):
            keys, values = field.message_type.fields
            first, amount = self._scalar(keys, 0), self._scalar(values, 0)
            value.update({(first + i) % 2**32: amount for i in range(rng.choice([1, 1, 1100]))})
        elif field.is_repeated:
            self._change_list(value, field)
        elif field.message_type:
            value.SetInParent()
        else:
            setattr(message, field.name, self._scalar(field, value))

    def _change_list(self, values, field):
        rng, way = self._rng, self._rng.random()
        index = rng.randrange(len(values)) if values else None
        if index is None and field.message_type:
            values.add()
        elif index is None:
            values.append(self._scalar(field, b"" if field.type == Field.TYPE_BYTES else 0))
        elif way < 0.15:
            del values[index]
        elif way < 0.35 or field.message_type:
            copies = rng.choice([1] * 30 + [2, 40, 70] * 3 + [9000] * (len(values) < 9))
            values.extend([values[index]] * copies)
        else:
            values[index] = self._scalar(field, values[index])

    def _scalar(self, field, old):
        rng = self._rng
        match field.type:
            case Field.TYPE_BOOL:
                return not old
            case Field.TYPE_FLOAT | Field.TYPE_DOUBLE:
                return rng.choice(FLOATS)
            case Field.TYPE_STRING:
                return rng.choice(["", "00-", "é" * 1000])
            case Field.TYPE_BYTES:
                filled = (rng.choice(PATTERNS) * len(old))[: len(old)]
                noise = rng.randbytes(len(old))
                return rng.choice([old[:-1], old + b"\0", old * 2, filled, filled, noise])
        near = [old - 1, old + 1, rng.randrange(old + 1)]
        value = rng.choice(rng.choice([near, self._edges, INTEGERS]))
        return value % (2**64 if field.type == Field.TYPE_UINT64 else 2**32)


def _is_map(field):
    return field.message_type and field.message_type.GetOptions().map_entry


def _messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not _is_map(field):
            for each in value[:8] if field.is_repeated else [value]:
                yield from _messages_in(each)
