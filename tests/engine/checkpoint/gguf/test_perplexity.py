import math

import pytest
import torch
from click.testing import CliRunner

from benchmarks import perplexity
from draftwire_engine.checkpoint.gguf.tokenizer import build_tokenizer
from tests.support.checkpoints import CORPUS, random_llama
from tests.support.gguf_files import SIZES, convert, write


def test_it_scores_the_second_half_of_each_chunk_after_a_bos(services, tmp_path):
    keys, tensors = convert(model := random_llama(**SIZES), "llama")
    keys |= {"tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.add_bos_token": True}
    (file := tmp_path / "text").write_text(text := f"{CORPUS} <eos> {CORPUS}")
    target = services.target(write(tmp_path / "x.gguf", keys, tensors), kernels="reference")
    options = ["--address", services.gateway(target).address, "--ctx-size=16", "--chunks=2"]
    output = CliRunner().invoke(perplexity.main, [str(file), *options]).output

    token_ids = build_tokenizer(keys)(text, split_special_tokens=True).input_ids
    chunks = torch.tensor(token_ids[:32]).view(2, 16)
    chunks[:, 0] = 0
    loss = torch.nn.functional.cross_entropy(model(chunks).logits[:, 8:-1].mT, chunks[:, 9:])
    value, rest = output.splitlines()[-1].split(" ", 1)
    assert (float(value), rest) == (pytest.approx(math.exp(loss), rel=1e-3), "over 14 tokens")
