"""DFlash and DFlash 2 heads, saved and drafted by Z Lab's `dflash`."""

from typing import Any
from unittest import mock

from common import (
    MASK_TOKEN,
    TARGET_LAYERS,
    TOKENS,
    VOCAB,
    Round,
    among_candidates,
    layer_config,
    load_target,
    outputs_of,
    randomize,
    sliding,
    write_expected,
)
from dflash import model as library
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from torch import Tensor, nn
from transformers import Qwen3Config


def dflash(name: str, kind: type[DFlashDraftModel] = DFlashDraftModel, **options: Any) -> None:
    target = load_target()
    model = kind(Qwen3Config(**layer_config(2, num_target_layers=TARGET_LAYERS, **options)))
    randomize(model, name)
    model.bfloat16().save_pretrained(name)
    model = kind.from_pretrained(name, dtype=target.dtype)

    def draft(length: int) -> Round:
        def force_anchor(*_: object) -> Tensor:
            hook.remove()
            return nn.functional.one_hot(TOKENS[None, length - 1 : length], VOCAB).float()

        # The library takes its anchor from the prefill's logits; the next logits are the draft's.
        hook = target.lm_head.register_forward_hook(force_anchor)
        prompt = TOKENS[None, : length - 1]
        if kind is DFlash2DraftModel:
            with mock.patch.object(model, "propose", wraps=model.propose) as propose:
                model.spec_generate(target, prompt, model.block_size, None)
            logits = reranked(model, *propose.call_args_list[0].args[:3])
        else:
            with outputs_of(target.lm_head) as outputs:
                model.spec_generate(target, prompt, model.block_size, None)
            logits = outputs[1][0]
        return Round(logits.argmax(-1), logits)

    write_expected(name, draft)


def reranked(model: DFlash2DraftModel, *arguments: Any) -> Tensor:
    """The selector's scores along its greedy path. It shows them only to its sampler."""
    with (
        mock.patch.object(library, "_sampling_probs", side_effect=lambda scores, _: scores),
        mock.patch.object(library, "_sample_probs", side_effect=lambda scores: scores.argmax(-1)),
    ):
        _, candidates, scores = model.propose(*arguments, temperature=1)
    return among_candidates(candidates[0], scores[0])


if __name__ == "__main__":
    dflash(
        "dflash-zlab",
        block_size=5,
        dflash_config={"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 3, 6]},
    )
    dflash(
        "dflash-zlab-sliding",
        dflash_config={"mask_token_id": MASK_TOKEN, "block_size": 4},
        **sliding(11),
    )
    dflash(
        "dflash2-zlab",
        DFlash2DraftModel,
        dflash_config={
            "mask_token_id": MASK_TOKEN,
            "block_size": 5,
            "target_layer_ids": [0, 3, 6],
            "conv_kernel_size": 3,
            "conv_group_size": 8,
            "selector_rank": 12,
            "selector_top_k": 5,
            "input_embedding_scale": 2.0,
            "output_multiplier": 0.8,
            "final_logit_softcapping": 4.0,
        },
        is_causal=False,
        **sliding(11),
    )
