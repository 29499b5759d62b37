"""One gated delta net or Mamba-2 layer with random weights, driven at the level of its ops."""

from dataclasses import replace

import torch
from torch.nn import functional
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5 import modeling_qwen3_5 as upstream

from draftwire.tree import nodes_in
from draftwire_engine.batch import NO_SLOT, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.kernels.interface import DeltaNet
from draftwire_engine.kv_layouts.delta_net import MambaShape
from tests.support.engines import GREEDY

PAGES, TOKENS = 6, 300  # A sequence's pages, and the vocabulary.


class Layer:
    """A token stands for a row of projections. Each sequence has scattered, dirty pages."""

    def __init__(self, ops, shape, sequences=3):
        torch.manual_seed(0)
        self.ops, self.shape = ops, shape
        self._rows = torch.randn(TOKENS, sum(shape.projected_parts)).bfloat16().half().float()
        rates = torch.logspace(-2, 1, shape.value_heads)  # Long memories and short ones.
        taps, biases = torch.randn(shape.taps, shape.channels), -3 * torch.rand_like(rates)
        self._weights = taps, rates, biases, torch.rand(shape.value_dim) + 0.5
        self.net = DeltaNet(*(each.to(ops.device) for each in self._weights), 1e-6)
        if isinstance(shape, MambaShape):
            bias, skips = (torch.randn(each).to(ops.device) for each in (len(taps.T), len(rates)))
            self.net = replace(self.net, norm=None, convolution_bias=bias, skips=skips)
        self.stack = shape.new_stack(ops, sequences * PAGES, 2)
        for stored in self.stack.tensors:
            stored.fill_(torch.nan)
        self._tables = torch.randperm(sequences * PAGES).view(sequences, -1).tolist()

    def segment(self, sequence, start, token_ids, tree=None, **others):
        return Segment(self._tables[sequence], start, token_ids, tree, GREEDY, **others)

    def run(self, *segments, slotless=0):
        """The first `slotless` rows get no slots."""
        batch = build_batch(segments, self.ops.device)
        self._batch = replace(batch, slots=batch.slots.clone())
        self._batch.slots[:slotless] = NO_SLOT
        dtype = self.ops.kv_dtype if self.ops.name.startswith("triton") else torch.float32
        projected = self._rows.to(self.ops.device, dtype)[batch.token_ids]
        return self.ops.run_delta_net(projected, self.net, self._batch, self.stack.layer(1)).cpu()

    def keep(self, *paths):
        self.stack.keep_paths(self.ops, self._batch, torch.tensor(paths, device=self.ops.device))

    def expected(self, token_ids):
        """By transformers' chunked form, which shares no step with ours."""
        shape, (taps, rates, biases, norm) = self.shape, self._weights
        inputs, z, b, a = self._rows[token_ids][None].split(shape.projected_parts, dim=2)
        bias = None if self.net.skips is None else self.net.convolution_bias.cpu()
        mixed = upstream.causal_conv1d_fn(inputs.mT, taps.T, bias, activation="silu").mT
        q, k, v = mixed.split([shape.key_width, shape.key_width, shape.value_width], dim=2)
        q, k = (each.unflatten(2, (-1, shape.key_dim)) for each in (q, k))
        v = v.unflatten(2, (-1, shape.value_dim))
        if isinstance(shape, MambaShape):
            options = {"D": self.net.skips.cpu(), "dt_bias": biases, "dt_softplus": True}
            out = mamba2_chunk_scan(v, a, -rates, k, q, chunk_size=16, **options)
            return (out.flatten(2) * functional.silu(z))[0]
        out, _ = upstream.torch_chunk_gated_delta_rule(
            q,
            k,
            v,
            g=-rates * functional.softplus(a + biases),
            beta=b.sigmoid(),
            use_qk_l2norm_in_kernel=True,
        )
        gated = upstream.Qwen3_5RMSNormGated(shape.value_dim).requires_grad_(False)
        gated.weight.copy_(norm)
        return gated(out, z.view_as(out))[0].flatten(1)


def path_tokens(tree, mask):
    return [tree.token_ids[node - 1] for node in nodes_in(mask)[1:]]
