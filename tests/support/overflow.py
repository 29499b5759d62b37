"""Checks that a backend's ops hide no NaN and no overflow, and let none leave its row."""

import torch

from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.config import Activation
from draftwire_engine.kernels.interface import Routing
from draftwire_engine.kv_layouts.latent import Latent
from draftwire_engine.kv_layouts.pages import KvShape
from tests.support.engines import GREEDY

NOT_FINITE = [torch.nan, torch.inf, -torch.inf]
# The root's first child is the broken row, and its sibling's slot comes after it.
SIBLINGS = Segment([0], 0, [1], TokenTree((2, 3), (0, 0), (1, 1)), GREEDY)


def assert_only_row_1_is_broken(out):
    assert out.flatten(1).isfinite().all(1).tolist() == [True, False, True]


def rows(ops, width, column=0, poison=1.0):
    x = torch.randn(3, width, generator=torch.Generator().manual_seed(0))
    x[1, column] = poison
    return x.to(ops.device)


def check_small_ops(ops, poison):
    ones = torch.ones(32, device=ops.device)
    for large in (poison, 1e30):
        assert ops.add_norm(rows(ops, 32, 5, large), None, ones, 1e-6)[1].isnan().all()
        ops.norm_heads(x := rows(ops, 32, 5, large), ones.view(2, 16), 1e-6)
        assert_only_row_1_is_broken(x)
    for activation in Activation:
        for column in (0, 16):
            assert_only_row_1_is_broken(ops.gated(rows(ops, 32, column, poison), activation))
    ops.soft_cap(x := rows(ops, 32, 5, poison), 30.0)
    assert_only_row_1_is_broken(x)
    ops.multiply_by_sigmoid(x := rows(ops, 32), rows(ops, 32, 5, poison))
    assert_only_row_1_is_broken(x)
    for is_sigmoid in (False, True):
        routing = Routing(2, ones[:8], is_sigmoid)
        assert_only_row_1_is_broken(ops.route(rows(ops, 8, 5, poison), routing)[1])


def check_attention(ops, poison):
    batch, rotary = build_batch([SIBLINGS], ops.device), rows(ops, 16)
    for column in (3, 5 * 16, 7 * 16):  # In a query, a key and a value.
        if column == 3 and torch.tensor(poison).isfinite():
            continue  # A query need not fit the cache.
        cache = ops.new_kv(1, 1, KvShape(2, 16)).layer(0)
        queries = ops.rotate_and_store(rows(ops, 8 * 16, column, poison), rotary, batch, cache)
        sinks = torch.zeros(4, device=ops.device)
        assert_only_row_1_is_broken(ops.attend(queries, batch, cache, sinks=sinks))
        assert all(each[:, :, :3].isfinite().all() for each in (cache.keys, cache.values))
    for column in (3, 35, 47):  # In the latent, and in each half of its key.
        cache = Latent(32, 16).new_stack(ops, 1, 1).layer(0)
        parts = rows(ops, 48, column, poison), rows(ops, 2 * 32), rows(ops, 2 * 16)
        queries = ops.rotate_and_store_latent(*parts, rotary, batch, cache)
        assert_only_row_1_is_broken(ops.attend(queries, batch, cache))
        assert cache.keys[:, :, :3].isfinite().all()
