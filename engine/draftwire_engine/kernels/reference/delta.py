"""The gated delta net and Mamba-2 in plain torch, one row at a time."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.tree import nodes_in
from draftwire_engine.batch import Batch
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kernels.reference.rowwise import inverse_root, rms_norm, sigmoid
from draftwire_engine.kv_layouts.delta_net import DeltaPages, DeltaShape
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS

L2_EPSILON = 1e-6


def run_delta_net(projected: Tensor, net: DeltaNet, batch: Batch, cache: DeltaPages) -> Tensor:
    shape = cache.shape
    inputs, gates, b, a = projected.split(shape.projected_parts, dim=1)
    steps = functional.softplus(a + net.step_biases)
    decays = torch.exp(-net.decay_rates * steps)
    out = projected.new_zeros(len(projected), shape.value_heads, shape.value_dim)
    for first, count in zip(batch.row_starts.tolist(), batch.row_counts.tolist(), strict=True):
        if not count:
            continue
        sequence = _Sequence(batch, first, cache)
        for row in range(first, first + count):
            start, nodes = int(batch.tree_starts[row]), nodes_in(int(batch.ancestors[row]))
            path = [*range(max(start - shape.taps, 0), start), *(start + each for each in nodes)]
            taps = torch.stack([*map(sequence.inputs, path[-shape.taps : -1]), inputs[row]])
            query, key, value = _convolve(taps, net, shape)

            state = sequence.state_after([start + each for each in nodes[1:-1]])
            if net.skips is None:
                recalled = decays[row, :, None] * _read(state, key)
                value = sigmoid(b[row, :, None]) * (value - recalled)
            else:
                out[row], value = net.skips[:, None] * value, steps[row, :, None] * value
            entry = torch.cat([inputs[row], key.flatten(), value.flatten()])
            after = _advance(state, entry, decays[row], shape)
            out[row] += _read(after, query)

            sequence.own[path[-1]], sequence.latest = inputs[row], (path[-1], after)
            if is_committed := len(nodes) == 1:
                sequence.state = after
            if (slot := int(batch.slots[row])) >= 0:
                page, offset = divmod(slot, PAGE_TOKENS)
                cache.entries[page, offset], cache.decays[page, offset] = entry, decays[row]
                if is_committed and not offset:
                    cache.states[page] = state
    if net.norm is not None:
        out = rms_norm(out, net.norm, net.epsilon)
    return out.flatten(1) * functional.silu(gates)


def fold_page(stack: DeltaPages, full: int, following: int) -> None:
    """Computes the starting state of the page that follows a full one, in every layer."""
    for cache in map(stack.layer, range(len(stack.states))):
        places = [(full, offset) for offset in range(PAGE_TOKENS)]
        cache.states[following] = _replay(cache.states[full], places, cache)


class _Sequence:
    """One segment's view of its past. Its own rows may have no slots, so it keeps their inputs."""

    def __init__(self, batch: Batch, first_row: int, cache: DeltaPages) -> None:
        self._cache, self._pages = cache, batch.pages[int(batch.page_starts[first_row]) :]
        self.own: dict[int, Tensor] = {}
        # A drafter's later passes start at a node, and their root ran before.
        computed = int(batch.tree_starts[first_row]) + int(batch.ancestors[first_row] != 1)
        # This is the state after the last committed token.
        self.state = torch.zeros_like(cache.states[0])
        if computed:
            page, last = self._place(computed - 1)
            self.state = _replay(cache.states[page], [(page, i) for i in range(last + 1)], cache)
        # This is the entry that ran last, and the state after it.
        self.latest = computed - 1, self.state

    def inputs(self, entry: int) -> Tensor:
        if entry in self.own:
            return self.own[entry]
        return self._cache.entries[self._place(entry)][: self._cache.shape.channels]

    def state_after(self, path: list[int]) -> Tensor:
        """`path` has the entries of the nodes that lead down from the root."""
        if path and path[-1] == self.latest[0]:
            return self.latest[1]
        return _replay(self.state, map(self._place, path), self._cache)

    def _place(self, entry: int) -> tuple[int, int]:
        return int(self._pages[entry // PAGE_TOKENS]), entry % PAGE_TOKENS


def _convolve(taps: Tensor, net: DeltaNet, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row's queries, keys and values, given its last ancestors' inputs and its own."""
    mixed = (taps * net.convolution[-len(taps) :]).sum(0)
    if net.convolution_bias is not None:
        mixed += net.convolution_bias
    both, value = functional.silu(mixed).split([2 * shape.key_width, shape.value_width])
    query, key = both = both.view(2, shape.key_heads, shape.key_dim)
    if net.skips is None:
        query, key = both * inverse_root(both.square().sum(2, keepdim=True) + L2_EPSILON)
        query = query * shape.key_dim**-0.5
    return query, key, value.view(shape.value_heads, shape.value_dim)


def _read(state: Tensor, keys: Tensor) -> Tensor:
    return (keys.repeat_interleave(len(state) // len(keys), 0)[:, None] @ state)[:, 0]


def _advance(state: Tensor, entry: Tensor, decays: Tensor, shape: DeltaShape) -> Tensor:
    _, keys, values = entry.split(shape.entry_parts)
    keys = keys.view(shape.key_heads, -1, 1).repeat_interleave(len(state) // shape.key_heads, 0)
    after: Tensor = decays[:, None, None] * state + keys * values.view(len(state), 1, -1)
    return after


def _replay(state: Tensor, places: Iterable[tuple[int, int]], cache: DeltaPages) -> Tensor:
    for place in places:
        state = _advance(state, cache.entries[place], cache.decays[place], cache.shape)
    return state
