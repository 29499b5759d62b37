"""Lists the Triton launches of real models' steps.

The models run on meta tensors, so the arguments are the real ones and nothing is computed.
"""

from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace

import torch

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAW_TOKENS, TokenTree
from draftwire_draft.passes import ModelPasses
from draftwire_draft.trees.best_first import BestFirst
from draftwire_engine.batch import Draws, Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.config import Activation
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import DeltaNet, Experts, Routing
from draftwire_engine.kernels.lora import Lora
from draftwire_engine.kernels.triton import attention_blocks, launch, packing, rank_sum, tiles
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.kv_layouts.delta_net import DeltaShape, MambaShape
from draftwire_engine.kv_layouts.latent import IndexedLatent, Latent
from draftwire_engine.kv_layouts.pages import KvCache, KvShape
from draftwire_engine.layers.loader import Loader
from draftwire_engine.models import read_family
from draftwire_target.verify.step import Step, run_step
from tests.gpu.weights import FORMATS, random_weight

META = torch.device("meta")
# On sm_100 it is the shortest loop that tuning can choose.
TWO_WARPS = tiles.QUANTIZED_CANDIDATES[tiles.FIRST.rows][-1]
# Query heads, the cache's layout, and a window, which brings gpt-oss's sinks with it.
ATTENTION = {
    "llama": (32, KvShape(8, 128), 0),
    "sliding": (8, KvShape(1, 256), 512),
    "wide": (8, KvShape(1, 512), 0),
    "latent": (128, Latent(512, 64), 0),
}
HIDDEN = 4096


def batch_of(rows, start=0):
    pages = range(32 + start // 32)
    return build_batch([Segment(pages, start, [0] * rows, TokenTree(), SamplingOptions())], META)


def use_tile(tile):
    tiles.TunedMatmul.tile = lambda *_: tile


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_steps(folder, ops):
    family = read_family(open_checkpoint(folder))
    config, engine = family.config, Engine.__new__(Engine)

    def read(_name, shape, dtype, **_):
        return empty(*shape, dtype=dtype)

    weights = SimpleNamespace(tensor=read, weight=read)
    engine.model = family.build(Loader(weights, ops, config.dtype, 1024))
    engine.cache = KvCache(config.page_layouts, ops, 32)
    engine.ops, engine.config, engine.device = ops, config, META
    for rows in (1, 65):
        run_step(engine, Step.VERIFY, batch_of(rows))
    batch = batch_of(1)
    BestFirst.fixed(15).run(ModelPasses(engine, batch))
    passes = ModelPasses(engine, replace(batch, window_pages=batch.pages, window_slots=batch.slots))
    passes.confidences = empty(1, dtype=torch.float32)
    BestFirst.chain(2).run(passes)
    rank_sum.add_ranks(empty(8, 1, HIDDEN, dtype=torch.float32))
    logits, drawn = engine.logits(batch), torch.empty(1, MAX_DRAW_TOKENS, device=META)
    ops.log_normalizers(logits)
    ops.top_tokens(drawn, batch.sampling, MAX_DRAW_TOKENS)
    draws = Draws(drawn.long(), drawn, drawn[:, 0].long(), drawn)
    ops.residual_logits(logits, batch.sampling, draws)
    ops.norm_heads(logits, torch.empty(10, 256, device=META), 1e-6)
    ops.gated(logits, Activation.GELU)
    ops.soft_cap(logits, 30.0)


def launch_attention(heads, layout, window, ops):
    [cache] = KvCache([layout], ops, 32).layers
    sinks = empty(heads, dtype=torch.float32) if window else None
    for rows in (1, 64):
        batch = batch_of(rows)
        if isinstance(layout, Latent):
            parts = (empty(rows, width) for width in (576, heads * 512, heads * 64))
            rotary = empty(9, 64, dtype=torch.float32)
            queries = ops.rotate_and_store_latent(*parts, rotary, batch, cache)
        else:
            queries = empty(rows, heads, layout.head_dim)
        ops.attend(queries, batch, cache, window, sinks=sinks)


def launch_sparse_attention(heads, ops):
    """DeepSeek V3.2's."""
    [cache] = KvCache([IndexedLatent(Latent(512, 64), Latent(64, 64))], ops, 32).layers
    floats = empty(128, dtype=torch.float32)
    ops.layer_norm(empty(1, 128), floats, floats, 1e-6)
    for rows in (1, 64):
        inputs = empty(rows, 64, 128), empty(rows, 64, dtype=torch.float32)
        slots = ops.select_tokens(*inputs, batch_of(rows), cache.index, 2048)
        ops.attend_selected(empty(rows, heads, 576), slots, cache.latent, 0.1)


def launch_delta_net(ops):
    """Qwen3.5-27B's."""
    shape, batch = DeltaShape(16, 48, 128, 128, 4), batch_of(1)
    cache, floats = KvCache([shape], ops, 32), torch.empty(128, device=META)
    projected = cache.layers[0].entries.new_empty(1, shape.channels + shape.value_width + 2 * 48)
    out = ops.run_delta_net(projected, DeltaNet(*[floats] * 4, 1e-6), batch, cache.layers[0])
    cache.keep_paths(batch, batch.output_counts)
    ops.multiply_by_sigmoid(out, out)


def launch_lora(ops):
    lora = Lora.empty(2, 16, HIDDEN, (0, HIDDEN, 2 * HIDDEN), ops.new_pages)
    packed, slots = ops.pack([empty(2 * HIDDEN, HIDDEN)]), batch_of(1).lora_slots
    for is_narrow in (False, True):
        ops.lora_linear(empty(1, HIDDEN), packed, lora, slots, is_narrow)
    table = Lora.empty(2, 16, 1000, (0, HIDDEN), ops.new_pages)
    ops.lora_embed(empty(1, HIDDEN).float(), batch_of(1).token_ids, table, slots)


def launch_mamba(ops):
    """Nemotron Nano 9B's, whose heads are no power of two, and its activation."""
    shape, batch = MambaShape(8, 128, 128, 80, 4), batch_of(1)
    cache, floats = KvCache([shape], ops, 32), torch.empty(128, device=META)
    net = DeltaNet(*[floats] * 3, convolution_bias=floats, skips=floats)
    out = ops.run_delta_net(empty(1, sum(shape.projected_parts)), net, batch, cache.layers[0])
    cache.keep_paths(batch, batch.output_counts)
    ops.gated(out, Activation.RELU2)
    ops.gated_linear(empty(1, HIDDEN), ops.pack([empty(HIDDEN, HIDDEN)]), Activation.RELU2)


def launch_format(name, tile, ops):
    use_tile(tile)
    ops.narrow_linear(empty(1, HIDDEN), packed := ops.pack([random_weight(name, 64, HIDDEN)]))
    if name in ("act-order", "iq4_xs"):
        ops.embed(packed, empty(1, dtype=torch.int64))


def launch_tile(name, tile, ops):
    """At its largest: with split-K and the gated epilogue at once."""
    use_tile(tile)
    packed = ops.pack(
        [empty(HIDDEN, HIDDEN) if name == "dense" else random_weight(name, 64, HIDDEN)]
    )
    ops.gated_linear(empty(1, HIDDEN), packed, Activation.SILU)


def launch_experts(name, rows, ops):
    scores = empty(rows, 256, dtype=torch.float32)
    routing = Routing(8, scores[0], is_sigmoid=True, bias=scores[0], groups=8, top_groups=4)
    ops.route(scores, routing)
    ops.route(scores[:, :1], Routing(1, scores[0], is_sigmoid=True, renormalizes=False))
    routed = ops.route(scores, Routing(8, scores[0]))
    router = ops.pack([empty(256, 7168, dtype=torch.float32 if rows > 1 else torch.bfloat16)])
    ops.route_linear(empty(rows, 7168), router, scores[0] if rows == 1 else None, routing)
    use_tile(tiles.FIRST._replace(parallel=rows == 1))
    gate_up = ops.pack_experts(2, lambda _: [random_weight(name, 128, HIDDEN)])
    down = ops.pack_experts(2, lambda _: [random_weight(name, 64, 64)])
    experts = Experts(gate_up, down, Activation.SWIGLU_OAI, 0, scores, scores)
    ops.run_experts(empty(rows, HIDDEN), *routed, experts)
    if rows > 1:
        ops.head_linear(empty(1, 128), down)


def cases(folder):
    """Each takes the ops, and makes some launches."""
    named = {
        f"attention {name}": partial(launch_attention, *each) for name, each in ATTENTION.items()
    }
    named |= {f"sparse {heads}": partial(launch_sparse_attention, heads) for heads in (16, 128)}
    named |= {"steps": partial(launch_steps, folder), "delta net": launch_delta_net}
    named["mamba"] = launch_mamba
    named["lora"] = launch_lora
    for kind, tile in (("format", tiles.FIRST), ("two warps", TWO_WARPS)):
        named |= {f"{kind} {name}": partial(launch_format, name, tile) for name in FORMATS}
    for name, candidates in (("dense", tiles.CANDIDATES), ("awq", tiles.QUANTIZED_CANDIDATES)):
        for tile in sorted(set(chain.from_iterable(candidates.values()))):
            named[f"tile {name} {'x'.join(map(str, tile))}"] = partial(launch_tile, name, tile)
    for name, rows in (("dense", 1), ("fp8 by block", 2)):
        named[f"experts {name}"] = partial(launch_experts, name, rows)
    return named


def launches_of(case, capability):
    """(kernel, grid, arguments, settings) for each. It leaves the kernels' modules patched."""
    made = []
    launch.launch = lambda kernel, grid, *given, **named: made.append((kernel, grid, given, named))
    packing.converts_fp8 = lambda _: capability >= 89
    attention_blocks.is_hopper = lambda _: capability == 90
    tiles.is_batch_invariant = lambda *_: True
    use_tile(tiles.FIRST)
    case(TritonOps(META, torch.bfloat16, exact=True))
    return made
