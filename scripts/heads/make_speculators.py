"""EAGLE-3, DFlash (1 and 2) and DSpark heads, saved and run by `speculators`' training passes."""

# ruff: noqa: E402
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import (
    DRAFT_VOCAB,
    EAGLE_STEPS,
    MASK_TOKEN,
    TARGET,
    TOKENS,
    VOCAB,
    Round,
    among_candidates,
    greedy_chain,
    layer_config,
    load_target,
    outputs_of,
    randomize,
    reduced_vocab,
    sliding,
    target_states,
    write_expected,
)
from torch import Tensor
from transformers import LlamaConfig, PretrainedConfig, Qwen3Config

# The data loader needs a vLLM client and datasets; the models take only a type alias from it.
sys.modules["speculators.train.data"] = mock.Mock(BatchType=dict)

from speculators import (
    DFlash2DraftModel,
    DFlashDraftModel,
    DSparkDraftModel,
    Eagle3DraftModel,
    SpeculatorModel,
)
from speculators.models.eagle3.data import shift_batch


def build(
    name: str,
    kind: type[SpeculatorModel],
    layer: PretrainedConfig,
    draft_vocab_size: int = DRAFT_VOCAB,
    **options: Any,
) -> SpeculatorModel:
    """Saves a head and loads it back, so that the results depend on the files alone."""
    t2d, d2t = reduced_vocab(name)
    model = kind.from_training_args(
        layer,
        t2d,
        d2t,
        verifier_name_or_path=TARGET,
        draft_vocab_size=draft_vocab_size,
        draft_attn_impl="eager",
        **options,
    )
    frozen = () if options.get("embed_requires_grad") else ("embed_tokens",)
    randomize(model, name, keep=("verifier_", *frozen))
    if kind is Eagle3DraftModel and "target_layer_ids" not in options:
        # Training spells the defaults out, but converted checkpoints leave them null.
        model.config.eagle_aux_hidden_state_layer_ids = None
    model.bfloat16().save_pretrained(name)
    # A copy of the library's own source.
    Path(name, "config.py").unlink(missing_ok=True)
    config = kind.config_class.from_pretrained(name)
    config.transformer_layer_config._attn_implementation = "eager"
    return kind.from_pretrained(name, config=config, dtype=torch.float32).eval()


def taps(model: SpeculatorModel, states: list[Tensor]) -> Tensor:
    # The library leaves this to vLLM, where id i is the input of layer i.
    return torch.cat([states[i] for i in model.target_layer_ids], -1)


def eagle3(name: str, layer: PretrainedConfig, **options: Any) -> None:
    target = load_target()
    model = build(name, Eagle3DraftModel, layer, ttt_steps=EAGLE_STEPS, **options)

    def draft(length: int) -> Round:
        states = target_states(target, length)

        def forward(tokens: Tensor) -> tuple[Tensor, None]:
            sample = shift_batch(
                {
                    "input_ids": tokens[0],
                    "hidden_states": taps(model, states)[0],
                    "verifier_last_hidden_states": states[-1][0],
                    "loss_mask": torch.ones_like(TOKENS),
                    "lengths": torch.tensor([len(TOKENS)]),
                    "position_ids": torch.arange(len(TOKENS)),
                }
            )
            inputs = {k: sample[k][None] for k in ("input_ids", "hidden_states", "position_ids")}
            documents = torch.zeros_like(inputs["input_ids"])
            with outputs_of(model.lm_head) as passes:
                model(**inputs, document_ids=documents, ttt_steps=EAGLE_STEPS)
            return torch.stack([logits[0, length - 2] for logits in passes]), None

        return greedy_chain(length, EAGLE_STEPS, model.d2t, forward)

    write_expected(name, draft)


def block(name: str, kind: type[SpeculatorModel], layer: PretrainedConfig, **options: Any) -> None:
    target = load_target()
    model = build(name, kind, layer, mask_token_id=MASK_TOKEN, **options)
    steps = model.config.speculators_config.proposal_methods[0].speculative_tokens

    def draft(length: int) -> Round:
        states = target_states(target, length)
        # Anchors are drawn from the loss mask, so this leaves one choice.
        anchor = (torch.arange(len(TOKENS)) == length - 1)[None]

        def forward(tokens: Tensor) -> tuple[Tensor, Tensor | None]:
            # Only the loss sees the final logits and confidences.
            with (
                mock.patch(f"{kind.__module__}.compute_metrics", return_value=(0, {})) as loss,
                outputs_of(model.norm) as normed,
            ):
                documents = torch.zeros_like(tokens)
                model(taps(model, states), tokens, anchor, states[-1], documents, max_anchors=1)
            if kind is DFlash2DraftModel:  # Its loss also scores the right token, so ask again.
                previous = model._predecessor_ids(
                    tokens, length - 1 + torch.arange(model.block_size)
                )
                unary = loss.call_args.kwargs["unary_logits"]
                candidates, scores = model.candidate_selector.select(unary, normed[-1], previous)
                return among_candidates(candidates[0, -steps:], scores[0, -steps:]), None
            logits, _, confidences, *_ = loss.call_args.args
            if kind is not DSparkDraftModel:
                return logits[0, -steps:], None
            return logits[0, -steps:], confidences[0, -steps:].sigmoid()

        return greedy_chain(length, steps, model.d2t, forward)

    write_expected(name, draft)


if __name__ == "__main__":
    eagle3(
        "eagle3-speculators",
        LlamaConfig(**layer_config(1)),
        target_layer_ids=[1, 3, 7],
        norm_before_residual=True,
    )
    eagle3(
        "eagle3-speculators-qwen3",
        Qwen3Config(**layer_config(1)),
        norm_before_residual=False,
        norm_before_fc=True,
        norm_output=True,
    )
    # The library refuses fc_norm together with norm_before_fc.
    eagle3(
        "eagle3-speculators-fcnorm",
        LlamaConfig(**layer_config(1, head_dim=8)),
        draft_vocab_size=VOCAB,
        target_layer_ids=[0, 6],
        norm_before_residual=False,
        fc_norm=True,
        embed_requires_grad=True,
    )
    block(
        "dflash-speculators",
        DFlashDraftModel,
        Qwen3Config(**layer_config(2)),
        block_size=5,
        target_layer_ids=[1, 3, 7],
    )
    block(
        "dflash-speculators-sliding",
        DFlashDraftModel,
        Qwen3Config(**layer_config(2, **sliding(11))),
        draft_vocab_size=VOCAB,
        block_size=4,
        target_layer_ids=[2, 6],
        sample_from_anchor=True,
    )
    block(
        "dflash2-speculators",
        DFlash2DraftModel,
        Qwen3Config(**layer_config(2, **sliding(11))),
        draft_vocab_size=VOCAB,
        block_size=4,
        target_layer_ids=[2, 6],
        sliding_window_non_causal=True,
        selector_rank=8,
    )
    block(
        "dspark-speculators",
        DSparkDraftModel,
        Qwen3Config(**layer_config(2)),
        block_size=5,
        target_layer_ids=[2, 6],
        markov_rank=8,
    )
    block(
        "dspark-speculators-gated",
        DSparkDraftModel,
        Qwen3Config(**layer_config(1, **sliding(11) | {"layer_types": ["sliding_attention"]})),
        block_size=5,
        target_layer_ids=[3, 5],
        markov_rank=8,
        markov_head_type="gated",
        confidence_head_with_markov=False,
        sample_from_anchor=False,
        sliding_window_non_causal=True,
    )
