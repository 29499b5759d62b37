"""A tiny random model and a blurred copy that drafts for it."""

import itertools
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

VOCAB_SIZE = 512
TEMPERATURE = 0.8  # A random model's greedy text is a loop, which is too easy to guess.
# These make the draft as confident, and as often right (71%), as SmolLM2-135M is for the 1.7B.
_SPREAD, _BLUR = 0.8, 0.021


def write_tiny_pair(folder: Path) -> tuple[str, str]:
    shape: dict[str, Any] = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 128}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": _SPREAD}
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model: Any = LlamaForCausalLM(LlamaConfig(**shape, bos_token_id=None, eos_token_id=None))
    model.requires_grad_(False).save_pretrained(folder / "target")
    for weight in model.parameters():
        weight += torch.randn_like(weight) * _BLUR
    model.save_pretrained(folder / "draft")
    return str(folder / "target"), str(folder / "draft")


def add_tokenizer(model: str) -> None:
    """The vocabulary is an end token, the bytes, and pairs of letters."""
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pairs = list(itertools.permutations(string.ascii_lowercase, 2))[: VOCAB_SIZE - len(alphabet)]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, pairs)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(first, second) for first, second in pairs]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(model)
