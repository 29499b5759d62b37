"""What gated delta nets cost, at Qwen3.5-2B's shapes on dummy weights.

    python -m benchmarks.hybrid

Prompts are compared with a Qwen3 of as many weights. The sides take turns, so that a change in the
machine's speed affects them alike.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import click
from transformers import AutoConfig

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.kv_layouts.pages import PAGE_TOKENS
from draftwire_engine.options import EngineOptions
from draftwire_target.startup.report import memory_reader
from draftwire_target.verify.step import Verifier

_BOTH = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
_HYBRID = {
    "intermediate_size": 6144,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
_DENSE = {
    "intermediate_size": 7264,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# The tree has six rows with its root. Its deepest path is accepted, and must be moved.
_TREE, _DEPTH = TokenTree((1, 2, 3, 4, 5), (0, 0, 1, 1, 3), (0.5,) * 5), 3
_READ_BYTES = 1 << 30


class _Model:
    def __init__(self, kind: str, shape: dict[str, int], options: EngineOptions) -> None:
        with tempfile.TemporaryDirectory() as folder:
            AutoConfig.for_model(kind, **_BOTH, **shape).save_pretrained(folder)
            self.engine = Engine(open_checkpoint(folder), options)
        self._verifier = Verifier(self.engine)
        # Filling the cache makes it resident, even for a context that was never run.
        for stack in self.engine.cache.stacks:
            for stored in stack.tensors:
                stored.fill_(0.01)

    def time_pass(self, start: int, tokens: int, tree: TokenTree | None) -> float:
        """Any tokens before `start` that the sequence lacks are taken to have run."""
        pool = self.engine.pool
        if (missing := start - len(pool.tokens_of(self))) > 0:
            assert pool.reserve(self, start)
            pool.commit(self, [0] * missing)
        assert pool.reserve(self, start + tokens, scratch=len(tree or ()))
        rows = Segment(pool.pages_of(self), start, [0] * tokens, tree, SamplingOptions(), _DEPTH)
        return _seconds(partial(self._verifier.verify, [rows]))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _compare_prompts(hybrid: _Model, dense: _Model, chunks: int) -> None:
    rows = hybrid.engine.ops.default_pass_rows
    starts = range(0, chunks * rows, rows)
    turns = [[each.time_pass(start, rows, None) for each in (hybrid, dense)] for start in starts]
    ours, theirs = (rows / statistics.median(each) for each in zip(*turns, strict=True))
    click.echo(f"prompt: {ours:.0f} tokens/s, {ours / theirs:.2f}x the dense {theirs:.0f}")


def _compare_steps(model: _Model, context: int) -> None:
    """A step replays its page's tokens, so this is the mean over every place in a page."""
    engine, turns = model.engine, []
    read = memory_reader(engine, _READ_BYTES)
    for start in (context, *range(context, context + PAGE_TOKENS)):
        passes = [model.time_pass(start, 1, tree) for tree in (TokenTree(), _TREE)]
        turns.append([_seconds(read) * engine.pass_bytes / _READ_BYTES, *passes])
    reading, plain, tree = (1e3 * statistics.fmean(each) for each in zip(*turns[1:], strict=True))
    click.echo(f"reading the weights: {reading:.1f} ms")
    click.echo(f"plain step: {plain:.1f} ms, {plain / reading:.2f}x that")
    click.echo(f"tree of {1 + len(_TREE)} rows: {tree:.1f} ms, {tree / plain:.2f}x a plain step")


@click.command(help=__doc__)
@click.option("--context", type=click.IntRange(1024, 8192), default=4000, help="For the steps.")
@click.option("--quantization", type=click.Choice(["int8", "int4"]))
@click.option("--layers", type=click.IntRange(4), default=24, help="Fewer, for a quick check.")
def main(context: int, quantization: str | None, layers: int) -> None:
    options = EngineOptions(
        load_format="dummy",
        quantization=quantization,
        device="cpu",
        max_model_len=context + 2 * PAGE_TOKENS,
        kv_cache_memory_bytes=1 << 30,
    )
    hybrid, dense = (
        _Model(kind, shape | {"num_hidden_layers": layers}, options)
        for kind, shape in (("qwen3_5_text", _HYBRID), ("qwen3", _DENSE))
    )
    sizes = " and ".join(f"{each.engine.pass_bytes / 1e9:.2f} GB" for each in (hybrid, dense))
    click.echo(f"{hybrid.engine.ops.name}, {hybrid.engine.ops.threads} threads, weights of {sizes}")
    _compare_prompts(hybrid, dense, chunks=5)
    _compare_steps(hybrid, context)


if __name__ == "__main__":
    main()
