"""Compiles every launch of a real step ahead of time, and prints what each needs, as JSON.

    python compile_kernels.py CONFIG_FOLDER CAPABILITY

The model runs on meta tensors, so the arguments are the real ones and nothing is computed. It is a
script because a process that has imported Triton's interpreter cannot compile.
"""

import json
import re
import sys
from itertools import chain
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAW_TOKENS, TokenTree
from draftwire_draft.passes import ModelPasses
from draftwire_draft.trees.best_first import BestFirst
from draftwire_engine.batch import Draws, Segment, build_batch
from draftwire_engine.checkpoint import Checkpoint
from draftwire_engine.config import Activation
from draftwire_engine.engine import Engine
from draftwire_engine.kernels.triton import launch, tiles
from draftwire_engine.kernels.triton.ops import TritonOps
from draftwire_engine.loader import Loader
from draftwire_engine.models import read_family
from draftwire_engine.pages import KvCache, KvShape
from draftwire_target.step import Step, run_step

META = torch.device("meta")
POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


def describe(kernel, arguments, settings):
    """What Triton's launcher would specialize on."""
    signature, constants, aligned = {}, {}, {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[name], aligned[index,] = POINTERS[value.dtype], [["tt.divisibility", 16]]
        elif value is None:
            signature[name], constants[name] = "constexpr", None
        else:
            signature[name] = "fp32" if isinstance(value, float) else "i32"
            if isinstance(value, int) and value % 16 == 0 and name not in kernel.do_not_specialize:
                aligned[index,] = [["tt.divisibility", 16]]
    for name in kernel.arg_names[len(arguments) :]:
        signature[name], constants[name] = "constexpr", settings.pop(name)
    return signature, constants, aligned


def main(folder, capability):
    compiled = {}

    def compile_launch(kernel, grid, *arguments, **settings):
        signature, constants, aligned = describe(kernel, arguments, settings)
        output_type = next(iter(signature.values()))
        if (key := f"{kernel.__name__} {constants} {output_type} {settings}") not in compiled:
            result = triton.compile(
                ASTSource(kernel, signature, constants, aligned),
                target=GPUTarget("cuda", int(capability), 32),
                options=settings | {"enable_fp_fusion": False},
            )
            compiled[key] = {
                "shared": result.metadata.shared,
                "pipelined": "cp.async" in result.asm["ptx"],
                "dots": sorted(
                    set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", result.asm["ptx"]))
                ),
            }

    launch.launch = compile_launch
    tiles.is_batch_invariant = lambda *_: True
    tiles.TunedMatmul.tile = lambda *_: tiles.FIRST
    family = read_family(Checkpoint(folder))
    config, engine = family.config, Engine.__new__(Engine)
    ops = engine.ops = TritonOps(META, config.dtype, exact=True)
    weights = SimpleNamespace(
        tensor=lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device=META)
    )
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
    for head_dim, window in ((256, 512), (512, 0)):  # Those of a Gemma 4.
        [cache] = KvCache([KvShape(1, head_dim)], ops, 32).layers
        for rows in (1, 64):
            ops.attend(cache.keys.new_empty(rows, 8, head_dim), batch(rows), cache, window)
    ops.norm_heads(logits, torch.empty(10, 256, device=META), 1e-6)
    ops.gated(logits, Activation.GELU)
    ops.soft_cap(logits, 30.0)
    # Each tile at its largest: with split-K and the gated epilogue at once.
    x = torch.empty(1, config.hidden_size, dtype=config.dtype, device=META)
    for tile in set(chain.from_iterable(tiles.CANDIDATES.values())):
        tiles.TunedMatmul.tile = lambda *_, tile=tile: tile
        ops.gated_linear(x, x.new_empty(x.shape[1], x.shape[1]), Activation.SILU)
    print(json.dumps(compiled, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
