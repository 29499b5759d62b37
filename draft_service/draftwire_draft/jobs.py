"""Validates a ProposeItem and turns it into a DraftJob."""

import math

import numpy as np

from draftwire.hidden_states import row_bytes
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import Update
from draftwire_draft.drafters.interface import DraftJob, Price

_BF16_EXPONENT = 0x7F80  # All set in an infinity and in a NaN.


class JobReader:
    """For the drafter that `info` describes."""

    def __init__(self, info: draft_pb2.DraftServiceInfoResponse) -> None:
        self._info = info
        is_head = info.HasField("features")
        self._row_bytes = row_bytes(info.features, info.target_shape) if is_head else 0

    def read(self, update: Update, item: draft_pb2.ProposeItem, price: Price) -> DraftJob:
        """Raises ValueError."""
        if item.node_budget > MAX_DRAFT_NODES:
            raise ValueError(f"node_budget is at most {MAX_DRAFT_NODES}")
        if item.draw and not (item.vocab_size and update.sampling.temperature):
            raise ValueError("a draw needs a vocab_size, and a temperature above zero")
        if not all(0 <= each < math.inf for each in price):
            raise ValueError("tokens_per_second and least_chance are finite and not negative")
        if item.HasField("ahead"):
            raise ValueError(f"{self._info.drafter} does not draft ahead")
        if self._row_bytes and item.node_budget and update.end == 1:
            raise ValueError("a head cannot draft before the target has run a token")
        return DraftJob(
            update,
            item.node_budget,
            item.chain,
            item.vocab_size if item.draw else 0,
            price,
            self._read_aux_states(item.features, update),
        )

    def _read_aux_states(self, features: common_pb2.Features, update: Update) -> bytes:
        data, start = features.rows, max(update.start - 1, 0)
        if data and not self._row_bytes:
            raise ValueError(f"{self._info.drafter} reads no features")
        if len(data) != (rows := update.end - 1 - start) * self._row_bytes:
            raise ValueError(
                f"the update needs {rows} rows of features, of {self._row_bytes} bytes each"
            )
        if data and features.start != start:
            raise ValueError("features start at the position before the update's first token")
        if data and (np.frombuffer(data, "<u2") & _BF16_EXPONENT).max() == _BF16_EXPONENT:
            raise ValueError("features must be finite")
        return data
