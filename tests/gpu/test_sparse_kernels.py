"""Sparse attention's Triton kernels against the reference, and against themselves."""

import pytest
import torch

from draftwire_engine.kernels.triton import attention_blocks, indexer, sparse_attention
from tests.support.gpu import ON_GPU
from tests.support.indexers import check_attention, check_selection

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")


@pytest.mark.parametrize("top_k", [6, 256], ids=["three rounds", "one round"])
def test_the_best_tokens_are_kept_in_position_order(ops, dtype, monkeypatch, top_k):
    """Seven rows at a time."""
    monkeypatch.setattr(indexer, "_MAX_SCORE_BYTES", 7 * 4 * 17 * 32)
    monkeypatch.setattr(indexer, "_SCORE_PROGRAMS", 1)
    monkeypatch.setattr(indexer, "_MIN_SPLITS", 2)
    check_selection(ops, dtype, top_k)


@pytest.mark.parametrize(("heads", "on_hopper"), [(48, False), (64, True)])
def test_a_row_has_the_same_bits_with_many_rows_and_with_few(
    ops, dtype, monkeypatch, heads, on_hopper
):
    if not ON_GPU:
        monkeypatch.setattr(attention_blocks, "is_hopper", lambda _: on_hopper)
    arguments, in_splits = check_attention(ops, dtype, heads, 512, 64, top_k=140)
    monkeypatch.setattr(sparse_attention, "_MIN_WHOLE_ROWS", 1)
    assert torch.equal(ops.attend_selected(*arguments)[:-1], in_splits[:-1])
