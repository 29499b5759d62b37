import pytest
import torch

from draftwire.v1.common_pb2 import AuxHiddenStates
from draftwire_target.verify.hidden_states import _stage


@pytest.mark.parametrize("values", [1, 63, 64, 8191, 8192, 1 << 20])  # Around each varint's limit.
def test_staged_rows_are_what_protobuf_would_serialize(values):
    rows = torch.arange(values).bfloat16()[None]
    expected = AuxHiddenStates(rows=rows.view(torch.uint8).numpy().tobytes())
    assert _stage(rows) == expected.SerializeToString()
