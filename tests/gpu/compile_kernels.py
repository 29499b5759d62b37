"""Compiles every launch of a real step ahead of time, and prints what each needs, as JSON.

    python -m tests.gpu.compile_kernels CONFIG_FOLDER CAPABILITY

The model runs on meta tensors, so the arguments are the real ones and nothing is computed. It is a
script because a process that has imported Triton's interpreter cannot compile.
"""

import json
import re
import sys
from itertools import chain
from pathlib import Path
from subprocess import check_output
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAW_TOKENS, TokenTree
from draftwire_draft.passes import ModelPasses
from draftwire_draft.trees.best_first import BestFirst
from draftwire_engine.batch import Draws, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.config import Activation
from draftwire_engine.delta_pages import DeltaShape
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.interface import DeltaNet, Experts, Routing
from draftwire_engine.kernels.triton import launch, packing, tiles
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.loader import Loader
from draftwire_engine.models import read_family
from draftwire_engine.models.latent_attention import Latent
from draftwire_engine.pages import KvCache, KvShape
from draftwire_target.step import Step, run_step
from tests.gpu.weights import random_weight

META = torch.device("meta")
# Between them: every code, every type of factor, offsets, and an order.
FORMATS = ("fp8 by output", "q5_k", "mxfp4", "nvfp4", "act-order")


def compile_for(target, kernel, arguments, settings):
    """Specializes as Triton's launcher would."""
    backend, settings = make_backend(target), settings | {"enable_fp_fusion": False}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(backend, settings, *bind(*arguments, **settings))
    return triton.compile(ASTSource(kernel, *specialization), target, vars(options))


def spilled_bytes(cubin):
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name])
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def waits_for_a_load(ttgir):
    """Whether a loop around a dot reads global memory other than by asynchronous copies."""
    loops = re.findall(r"^( *)\S.* scf\.for .*\n((?:\1 .*\n)*)", ttgir, re.MULTILINE)
    bodies = [body for _, body in loops if re.search(r"[._]dot ", body)]
    return not bodies or any("tt.load" in body for body in bodies)


def launch_quantized_and_experts(ops, x):
    def matrix(name, outputs=64):
        return random_weight(name, outputs, x.shape[1], x.dtype)

    tiles.TunedMatmul.tile = lambda *_: tiles.FIRST
    for name in FORMATS:
        ops.narrow_linear(x, packed := ops.pack([matrix(name)]))
    ops.embed(packed, x.new_empty(1, dtype=torch.int64))
    scores = x.new_empty((1, 256), dtype=torch.float32)
    routing = Routing(8, scores[0], is_sigmoid=True, bias=scores[0], groups=8, top_groups=4)
    ops.route(scores, routing)
    ops.route(scores[:, :1], Routing(1, scores[0], is_sigmoid=True, renormalizes=False))
    routed = ops.route(scores, Routing(8, scores[0]))
    for name, rows in (("dense", 1), ("fp8 by block", 2)):
        tile = tiles.FIRST._replace(parallel=rows == 1)
        tiles.TunedMatmul.tile = lambda *_, tile=tile: tile
        gate_up = ops.pack_experts(2, lambda _, name=name: [matrix(name, 128)])
        down = ops.pack_experts(2, lambda _, name=name: [random_weight(name, 64, 64, x.dtype)])
        experts = Experts(gate_up, down, Activation.SWIGLU_OAI, 0, scores, scores)
        ops.run_experts(*(each.repeat(rows, 1) for each in (x, *routed)), experts)
    ops.head_linear(x[:, :128], down)
    packed = ops.pack([matrix("awq")])
    for tile in set(chain.from_iterable(tiles.QUANTIZED_CANDIDATES.values())) - {tiles.FIRST}:
        tiles.TunedMatmul.tile = lambda *_, tile=tile: tile
        ops.gated_linear(x, packed, Activation.SILU)


def launch_delta_net(ops, batch):
    """Qwen3.5-27B's."""
    shape = DeltaShape(16, 48, 128, 128, 4)
    cache, floats = KvCache([shape], ops, 32), torch.empty(128, device=META)
    projected = cache.layers[0].entries.new_empty(1, shape.channels + shape.value_width + 2 * 48)
    out = ops.run_delta_net(projected, DeltaNet(*[floats] * 4, 1e-6), batch, cache.layers[0])
    cache.keep_paths(batch, batch.output_counts)
    ops.multiply_by_sigmoid(out, out)


def launch_latent_attention(ops, batches):
    """DeepSeek's."""
    [cache], rotary = KvCache([Latent(512, 64)], ops, 32).layers, torch.empty(9, 64, device=META)
    for batch in batches:
        rows = len(batch.token_ids)
        parts = (cache.keys.new_empty(rows, width) for width in (576, 128 * 512, 128 * 64))
        ops.attend(ops.rotate_and_store_latent(*parts, rotary, batch, cache), batch, cache)


def main(folder, capability):
    compiled, target = {}, GPUTarget("cuda", int(capability), 32)

    def compile_launch(kernel, grid, *arguments, **settings):
        # Only a dot is lowered differently for later chips.
        if target.arch > 80 and not kernel.__name__.startswith(("_matmul", "_attend")):
            return
        types = tree_map(lambda each: getattr(each, "dtype", type(each)), arguments)
        if (key := f"{kernel.__name__} {settings} {types}") not in compiled:
            result = compile_for(target, kernel, arguments, settings)
            compiled[key] = {
                "shared": result.metadata.shared,
                "spilled": spilled_bytes(result.asm["cubin"]),
                "pipelined": not waits_for_a_load(result.asm["ttgir"]),
                "dots": sorted(
                    set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", result.asm["ptx"]))
                ),
            }

    packing.converts_fp8 = lambda _: int(capability) >= 89
    launch.launch = compile_launch
    tiles.is_batch_invariant = lambda *_: True
    tiles.TunedMatmul.tile = lambda *_: tiles.FIRST
    family = read_family(Checkpoint(folder))
    config, engine = family.config, Engine.__new__(Engine)
    ops = engine.ops = TritonOps(META, config.dtype, exact=True)

    def empty(_name, shape, dtype, **_):
        return torch.empty(shape, dtype=dtype, device=META)

    weights = SimpleNamespace(tensor=empty, weight=empty)
    engine.model = family.build(Loader(weights, ops, config.dtype, 1024))
    engine.cache = KvCache(config.page_layouts, ops, 32)
    engine.config, engine.device = config, META

    def batch(rows):
        return build_batch(
            [Segment(range(32), 0, [0] * rows, TokenTree(), SamplingOptions())], META
        )

    for rows in (1, 65):
        run_step(engine, Step.VERIFY, batch(rows))
    BestFirst.fixed(15).run(ModelPasses(engine, batch(1)))
    logits, drawn = engine.logits(batch(1)), torch.empty(1, MAX_DRAW_TOKENS, device=META)
    ops.log_normalizers(logits)
    ops.top_tokens(drawn, batch(1).sampling, MAX_DRAW_TOKENS)
    draws = Draws(drawn.long(), drawn, drawn[:, 0].long(), drawn)
    ops.residual_logits(logits, batch(1).sampling, draws)
    for head_dim, window in ((256, 512), (512, 0)):  # A Gemma 4's, and gpt-oss's sinks.
        [cache] = KvCache([KvShape(1, head_dim)], ops, 32).layers
        for rows in (1, 64):
            queries, sinks = cache.keys.new_empty(rows, 8, head_dim), logits if window else None
            ops.attend(queries, batch(rows), cache, window, sinks=sinks)
    launch_latent_attention(ops, [batch(1), batch(64)])
    launch_delta_net(ops, batch(1))
    ops.norm_heads(logits, torch.empty(10, 256, device=META), 1e-6)
    ops.gated(logits, Activation.GELU)
    ops.soft_cap(logits, 30.0)
    # Each tile at its largest: with split-K and the gated epilogue at once.
    x = torch.empty(1, config.hidden_size, dtype=config.dtype, device=META)
    for tile in set(chain.from_iterable(tiles.CANDIDATES.values())):
        tiles.TunedMatmul.tile = lambda *_, tile=tile: tile
        ops.gated_linear(x, x.new_empty(x.shape[1], x.shape[1]), Activation.SILU)
    launch_quantized_and_experts(ops, x)
    print(json.dumps(compiled, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
