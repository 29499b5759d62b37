"""What every library's fixtures share: the target, the sequence and the file of results."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaForCausalLM

# Relative to the fixtures folder, because speculators records the path in its configs.
TARGET = "target"
TARGET_LAYERS = 8
HIDDEN = 32
VOCAB = 96
DRAFT_VOCAB = 40
MASK_TOKEN = VOCAB - 1
EAGLE_STEPS = 3
LENGTHS = (9, 10, 13, 34, 38)
TOKENS = torch.randint(MASK_TOKEN, (44,), generator=torch.Generator().manual_seed(0))
# Closer logits than this could swap under another implementation's rounding.
MIN_MARGIN = 5e-4


class Round(NamedTuple):
    drafts: Tensor
    logits: Tensor
    confidences: Tensor | None = None


def layer_config(layers: int, **overrides: Any) -> dict[str, Any]:
    """A head's sizes, unlike the target's so that reading the wrong config shows."""
    return {
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 24,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": False,
    } | overrides


def sliding(window: int) -> dict[str, Any]:
    return {
        "use_sliding_window": True,
        "sliding_window": window,
        "layer_types": ["sliding_attention", "full_attention"],
    }


def seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def randomize(model: nn.Module, name: str, keep: tuple[str, ...] = ()) -> None:
    """Draws weights that bf16 holds exactly, large enough for every one of them to matter."""
    for key, weight in model.named_parameters():
        if key.startswith(keep):
            continue
        values = torch.randn(weight.shape, generator=seeded(f"{name}/{key}"))
        if "norm" in key:
            values = 1 + 0.3 * values
        elif key.endswith(("bias", "base_kernel")) or "codebook" in key:
            values = 0.5 * values
        elif "kernel_projection" in key:
            values = 0.3 * values / weight.shape[1] ** 0.5
        elif "embed_tokens" not in key and "markov_w1" not in key:
            values = values / weight.shape[1] ** 0.5
        weight.data.copy_(values.bfloat16())
    model.eval()


def reduced_vocab(name: str) -> tuple[Tensor, Tensor]:
    """Returns t2d and d2t."""
    kept = torch.randperm(VOCAB, generator=seeded(name))[:DRAFT_VOCAB].sort().values
    return torch.isin(torch.arange(VOCAB), kept), kept - torch.arange(DRAFT_VOCAB)


def load_target() -> LlamaForCausalLM:
    return LlamaForCausalLM.from_pretrained(TARGET, dtype=torch.float32).eval()


def target_states(target: LlamaForCausalLM, length: int) -> list[Tensor]:
    """The target's `hidden_states`, zeroed from the anchor on so that no head can look ahead."""
    states = target(TOKENS[None, : length - 1], output_hidden_states=True).hidden_states
    return [nn.functional.pad(state, (0, 0, 0, len(TOKENS) - length + 1)) for state in states]


@contextmanager
def outputs_of(module: nn.Module) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


def among_candidates(token_ids: Tensor, scores: Tensor) -> Tensor:
    """Logits over the vocabulary, from a selector's scores of a few tokens."""
    return torch.full((len(scores), VOCAB), -torch.inf).scatter(1, token_ids, scores)


def greedy_chain(
    length: int,
    steps: int,
    d2t: Tensor | None,
    forward: Callable[[Tensor], tuple[Tensor, Tensor | None]],
) -> Round:
    """Drafts with a training pass, by making each draft the next pass's ground truth.

    `forward` maps a sequence to the logits and confidences of the steps after the anchor.
    """
    tokens = TOKENS.clone()
    for step in range(steps):
        logits, confidences = forward(tokens[None])
        best = logits[step].argmax()
        tokens[length + step] = best if d2t is None else best + d2t[best]
    return Round(tokens[length : length + steps], logits, confidences)


def write_expected(name: str, draft: Callable[[int], Round]) -> None:
    with torch.no_grad():
        rounds = [draft(length) for length in LENGTHS]
    tensors = {"tokens": TOKENS, "lengths": torch.tensor(LENGTHS)}
    for field, values in zip(Round._fields, zip(*rounds, strict=True), strict=True):
        if values[0] is not None:
            tensors[field] = torch.stack(values)
    best = tensors["logits"].topk(2).values
    margin = (best[..., 0] - best[..., 1]).min().item()
    if not margin >= MIN_MARGIN:
        raise SystemExit(f"{name}: the best two logits are only {margin:.1e} apart")
    save_file(tensors, Path(name, "expected.safetensors"))
    print(f"{name}: logits {list(tensors['logits'].shape)}, smallest margin {margin:.4f}")
