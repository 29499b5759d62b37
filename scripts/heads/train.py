"""Trains two small heads with `speculators`' models and losses, and scores them offline.

    python train.py MODEL FOLDER

The target's states come from transformers, so nothing here shares code with the server.
"""

# ruff: noqa: E402
import json
import random
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, Qwen3Config

# The data loader needs a vLLM client and datasets; the models take only a type alias from it.
sys.modules["speculators.train.data"] = mock.Mock(BatchType=dict)

from speculators import DSparkDraftModel, Eagle3DraftModel, SpeculatorModel
from speculators.losses import resolve_loss_config
from speculators.losses.eager import tv_loss

TAPS = [2, 15, 27]
DRAFT_VOCAB, DEPTH, EPOCHS, ANCHORS = 4096, 3, 3, 48
LOSS = resolve_loss_config("kl_div", "eager")
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rope_parameters",
    "rms_norm_eps",
)


class Sample(NamedTuple):
    tokens: Tensor
    prompt_length: int
    taps: Tensor  # bf16
    last: Tensor  # bf16, before the final norm.


@torch.no_grad()
def with_states(target: PreTrainedModel, path: Path) -> list[Sample]:
    samples, last = [], []
    hook = target.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0]))
    for prompt, answer in json.loads(path.read_text()):
        if len(answer) > 1:
            tokens = torch.tensor([prompt + answer])
            states = target.model(tokens, output_hidden_states=True).hidden_states
            taps = torch.cat([states[layer] for layer in TAPS], dim=2)
            samples.append(Sample(tokens, len(prompt), taps.bfloat16(), last.pop().bfloat16()))
    hook.remove()
    return samples


def run_eagle3(head: SpeculatorModel, sample: Sample) -> tuple[Tensor, Tensor]:
    """The loss, and the chain that it drafts after each token of the answer, if that goes right."""
    tokens, steps = sample.tokens[:, 1:], 2 if head.training else DEPTH
    guesses, loss, _ = head(
        sample.taps[:, :-1].float(),
        tokens,
        torch.zeros_like(tokens),
        loss_mask=torch.arange(tokens.shape[1])[None] >= sample.prompt_length - 1,
        verifier_last_hidden_states=sample.last[:, 1:].float(),
        ttt_steps=steps,
        loss_config=LOSS,
    )
    return loss, torch.cat(guesses).T[sample.prompt_length - 1 :]


def run_dspark(head: SpeculatorModel, sample: Sample) -> tuple[Tensor, Tensor]:
    length, extra = sample.tokens.shape[1], 0 if head.training else DEPTH  # It skips the last few.
    tokens = pad(sample.tokens, (0, extra))
    taps, last = (pad(each.float(), (0, 0, 0, extra)) for each in (sample.taps, sample.last))
    is_answer = torch.arange(length + extra)[None] >= sample.prompt_length
    anchors = ANCHORS if head.training else length - sample.prompt_length
    module = sys.modules[type(head).__module__]
    # Only the loss sees the final logits.
    with mock.patch.object(module, "compute_metrics", wraps=module.compute_metrics) as seen:
        inputs = taps, tokens, is_answer, last, torch.zeros_like(tokens)
        _, loss, _ = head(*inputs, max_anchors=anchors, loss_config=LOSS, tv_loss_fn=tv_loss)
    return loss, seen.call_args.args[0].argmax(2).view(anchors, DEPTH)


def train(head: SpeculatorModel, run: Any, samples: list[Sample]) -> None:
    weights = [each for each in head.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1e-3, EPOCHS * len(samples), pct_start=0.05, cycle_momentum=False
    )
    for epoch in range(EPOCHS):
        started, total = time.monotonic(), 0.0
        for sample in random.Random(epoch).sample(samples, len(samples)):
            loss, _ = run(head, sample)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(samples):.3f}, {time.monotonic() - started:.0f} s")


@torch.no_grad()
def score(head: SpeculatorModel, run: Any, samples: list[Sample]) -> dict[str, float]:
    """Tokens a round, by replaying the rounds that chains of one and of DEPTH drafts would take."""
    rounds, tokens = {1: 0, DEPTH: 0}, 0
    for sample in samples:
        _, guesses = run(head.eval(), sample)
        following = pad(sample.tokens[0, sample.prompt_length + 1 :], (0, DEPTH), value=-1)
        right = (guesses + head.d2t[guesses] == following.unfold(0, DEPTH, 1)).cumprod(1).sum(1)
        tokens += len(right) - 1
        for depth in rounds:
            newest = 0
            while newest < len(right) - 1:
                newest += 1 + min(int(right[newest]), depth)
                rounds[depth] += 1
    return {f"chain of {depth}": tokens / count for depth, count in rounds.items()}


def main(model: str, folder: Path) -> None:
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    seen, unseen = (with_states(target, folder / f"{name}.json") for name in ("train", "unseen"))
    counts = torch.cat([each.tokens[0] for each in seen]).bincount(
        minlength=target.config.vocab_size
    )
    kept = counts.topk(DRAFT_VOCAB).indices.sort().values
    t2d, d2t = (
        torch.zeros_like(counts, dtype=torch.bool).index_fill(0, kept, True),
        kept - torch.arange(DRAFT_VOCAB),
    )
    sizes = {key: getattr(target.config, key) for key in SIZES} | {"num_hidden_layers": 1}
    common = {
        "verifier_name_or_path": model,
        "draft_vocab_size": DRAFT_VOCAB,
        "target_layer_ids": TAPS,
        "draft_attn_impl": "eager",
    }
    eagle3 = {"norm_before_residual": True, "fc_norm": True, "ttt_steps": DEPTH}
    dspark = {"mask_token_id": target.config.vocab_size - 1, "block_size": DEPTH, "markov_rank": 32}
    for name, kind, layer, options, run in (
        ("eagle3", Eagle3DraftModel, LlamaConfig, eagle3, run_eagle3),
        ("dspark", DSparkDraftModel, Qwen3Config, dspark, run_dspark),
    ):
        head = kind.from_training_args(layer(**sizes), t2d, d2t, **common, **options).float()
        train(head, run, seen)
        head.save_pretrained(folder / name)
        (folder / name / "offline.json").write_text(json.dumps(score(head, run, unseen)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
