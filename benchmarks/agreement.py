"""Compares a model's logits with those of transformers in f32, and a tree's with plain steps'.

    python -m benchmarks.agreement MODEL [--kernels NAME]

The text is docs/architecture.md. A near tie between two experts may fall either way, which
moves a few rows far more than the rest, so the median error is shown beside the largest.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.options import EngineOptions

_TEXT = Path(__file__).parents[1] / "docs/architecture.md"
_CHAIN = 32


def logits_in_chains(engine: Engine, token_ids: list[int], length: int) -> Tensor:
    """Returns every position's logits, from passes that each verify a chain of `length` tokens."""
    rows = []
    for start in range(0, len(token_ids), length):
        root, *rest = token_ids[start : start + length]
        chain = TokenTree.chain(rest, [1] * len(rest))
        engine.pool.reserve(0, start + 1, scratch=len(rest))
        segment = Segment(engine.pool.pages_of(0), start, [root], chain, SamplingOptions())
        rows.append(engine.logits(batch := build_batch([segment], engine.device)).clone())
        engine.keep_paths(batch, torch.tensor(chain.ancestor_masks()[-1:]))
    engine.pool.release(0)
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--kernels", default=EngineOptions().kernels)
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    token_ids = tokenizer.encode(_TEXT.read_text())[: arguments.tokens]

    options = EngineOptions(kernels=arguments.kernels, max_model_len=len(token_ids) + _CHAIN)
    engine = Engine(open_checkpoint(arguments.model), options)
    ours = logits_in_chains(engine, token_ids, _CHAIN)
    plain = logits_in_chains(engine, token_ids[: 2 * _CHAIN], 1)
    del engine
    oracle = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    with torch.no_grad():
        theirs = oracle(torch.tensor([token_ids])).logits[0]

    errors, expected = (ours - theirs).abs().amax(1), theirs.log_softmax(1)
    divergence = (expected.exp() * (expected - ours.log_softmax(1))).sum(1).mean()
    agreeing = int((ours.argmax(1) == theirs.argmax(1)).sum())
    equal = int((plain == ours[: len(plain)]).all(1).sum())
    print(f"a row's largest logit error: median {errors.median():.2g}, worst {errors.max():.2g}")
    print(f"mean KL divergence: {divergence:.2g}")
    print(f"same top token: {agreeing} of {len(ours)}")
    print(f"plain steps with the bits of the chains: {equal} of {len(plain)}")


if __name__ == "__main__":
    main()
