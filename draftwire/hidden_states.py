"""The size of the auxiliary hidden states that a target sends to a drafter's head."""

from collections.abc import Sequence

from draftwire.v1 import common_pb2

# A message has at most this much, which leaves a quarter of gRPC's size limit for the rest.
MAX_HIDDEN_STATE_BYTES = 48 << 20
VALUE_BYTES = 2
LENGTH_PREFIXED = 2  # Protobuf's wire type for bytes and messages.


def row_bytes(spec: common_pb2.AuxSpec, shape: common_pb2.ModelShape) -> int:
    """Returns one token's bytes. Raises ValueError unless such a model has those layers."""
    _require_rising("state_layers", spec.state_layers, shape.layers + 1)
    _require_rising("kv_layers", spec.kv_layers, len(shape.kv_widths))
    kv_values = sum(2 * shape.kv_widths[layer] for layer in spec.kv_layers)
    if not (values := len(spec.state_layers) * shape.hidden_size + kv_values):
        raise ValueError("the aux_spec names no layer")
    return values * VALUE_BYTES


def _require_rising(name: str, layers: Sequence[int], limit: int) -> None:
    if len(layers) > limit or list(layers) != sorted(set(layers) & set(range(limit))):
        raise ValueError(f"{name} must rise, and be below {limit}")


def field_header(number: int, size: int) -> bytes:
    """Protobuf's tag and length for a field, so that rows can be serialized without a copy."""
    return _varint(number << 3 | LENGTH_PREFIXED) + _varint(size)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
