"""Validates a ProposeItem and turns it into a DraftJob."""

import math

import numpy as np

from draftwire.hidden_states import row_bytes
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2, draft_pb2
from draftwire.worker.sequence_table import Update
from draftwire_draft.interface import DraftJob, Thresholds

_BF16_EXPONENT = 0x7F80  # All of these bits are set in an infinity and in a NaN.


class JobReader:
    """Checks items for the drafter that `info` describes."""

    def __init__(self, info: draft_pb2.DraftServiceInfoResponse) -> None:
        self._info = info
        is_head = info.HasField("aux_spec")
        self._row_bytes = row_bytes(info.aux_spec, info.target_shape) if is_head else 0

    def read(self, update: Update, item: draft_pb2.ProposeItem, thresholds: Thresholds) -> DraftJob:
        """Raises ValueError."""
        if item.node_budget > MAX_DRAFT_NODES:
            raise ValueError(f"node_budget is at most {MAX_DRAFT_NODES}")
        if item.draw and not (item.vocab_size and update.sampling.temperature):
            raise ValueError("a draw needs a vocab_size, and a temperature above zero")
        if not all(0 <= each < math.inf for each in thresholds):
            raise ValueError("tokens_per_second and min_prob are finite and not negative")
        if self._row_bytes and item.node_budget and update.end == 1:
            raise ValueError("a head cannot draft before the target has run a token")
        return DraftJob(
            update,
            item.node_budget,
            item.chain,
            item.vocab_size if item.draw else 0,
            thresholds,
            self._read_hidden_states(item.aux_hidden_states, update),
        )

    def _read_hidden_states(self, states: common_pb2.AuxHiddenStates, update: Update) -> bytes:
        data, start = states.rows, max(update.start - 1, 0)
        if data and not self._row_bytes:
            raise ValueError(f"{self._info.drafter} reads no hidden states")
        if len(data) != (rows := update.end - 1 - start) * self._row_bytes:
            raise ValueError(
                f"the update needs {rows} rows of hidden states, of {self._row_bytes} bytes each"
            )
        if data and states.start != start:
            raise ValueError("hidden states start at the position before the update's first token")
        if data and (np.frombuffer(data, "<u2") & _BF16_EXPONENT).max() == _BF16_EXPONENT:
            raise ValueError("hidden states must be finite")
        return data
