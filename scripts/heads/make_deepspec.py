"""EAGLE-3 and DSpark heads with Qwen3's and Gemma 4's layers, saved and drafted by DeepSpec."""

from typing import Any

import torch
from common import (
    EAGLE_STEPS,
    MASK_TOKEN,
    TARGET_LAYERS,
    TOKENS,
    Round,
    layer_config,
    load_target,
    randomize,
    target_states,
    write_expected,
)
from deepspec.modeling.dspark import Gemma4DSparkModel, Qwen3DSparkModel, extract_context_feature
from deepspec.modeling.eagle3 import (
    Gemma4Eagle3Model,
    Qwen3Eagle3Model,
    extract_eagle3_context_feature,
)
from transformers import DynamicCache, Gemma4TextConfig, Qwen3Config

GEMMA = {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
}


def saved(name: str, kind: Any, layers: int, **options: Any) -> Any:
    sizes = layer_config(
        layers, num_target_layers=TARGET_LAYERS, layer_types=["full_attention"] * layers, **options
    )
    if is_gemma := "gemma" in name:
        del sizes["rope_theta"]
    model = kind(Gemma4TextConfig(**sizes, **GEMMA) if is_gemma else Qwen3Config(**sizes))
    randomize(model, name)
    if is_gemma:  # Its embeddings are scaled up, and its attention scores are not scaled down.
        model.embed_tokens.weight.data *= 0.25
        for layer in model.layers:
            layer.self_attn.q_norm.weight.data *= 0.25
            layer.layer_scalar.fill_(0.75)
    model.bfloat16().save_pretrained(name)
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").eval()


def eagle3(name: str, kind: Any) -> None:
    target, layer_ids = load_target(), [0, 1, 3, 5, 6]
    model = saved(name, kind, 1, target_layer_ids=layer_ids, ttt_length=7, step_loss_decay=0.8)

    def draft(length: int) -> Round:
        states = extract_eagle3_context_feature(target_states(target, length), layer_ids)
        states, tokens = states[:, : length - 1], TOKENS[None, 1:length]
        cache, steps = DynamicCache(), []
        for _ in range(EAGLE_STEPS):
            positions = cache.get_seq_length() + torch.arange(tokens.shape[1])[None]
            states = model.extend_draft_cache(states, tokens, positions, cache)
            steps.append(model.compute_logits(states))
            tokens = steps[-1].argmax(-1)
        logits = torch.cat(steps, dim=1)[0]
        return Round(logits.argmax(-1), logits)

    write_expected(name, draft)


def dspark(name: str, kind: Any) -> None:
    target, layer_ids = load_target(), [-1, 2, 6]
    model = saved(
        name,
        kind,
        2,
        target_layer_ids=layer_ids,
        block_size=4,
        mask_token_id=MASK_TOKEN,
        num_anchors=8,
        markov_rank=8,
        markov_head_type="vanilla",
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    )

    def draft(length: int) -> Round:
        states = extract_context_feature(target_states(target, length), layer_ids)
        block = torch.full((1, model.block_size), MASK_TOKEN)
        block[0, 0] = TOKENS[length - 1]
        hidden = model._forward_backbone(
            position_ids=torch.arange(length - 1 + model.block_size)[None],
            noise_embedding=model.embed_tokens(block),
            target_hidden_states=states[:, : length - 1],
            is_causal=False,
        )
        drafts, logits = model.sample_draft_tokens(
            model.compute_logits(hidden), first_prev_token_ids=block[:, 0], hidden_states=hidden
        )
        previous = torch.cat([block[:, :1], drafts[:, :-1]], dim=1)
        confidences = model.predict_confidence_step(hidden, previous).sigmoid()
        return Round(drafts[0], logits[0], confidences.flatten())

    write_expected(name, draft)


if __name__ == "__main__":
    eagle3("eagle3-deepspec", Qwen3Eagle3Model)
    eagle3("eagle3-deepspec-gemma", Gemma4Eagle3Model)
    dspark("dspark-deepspec", Qwen3DSparkModel)
    dspark("dspark-deepspec-gemma", Gemma4DSparkModel)
