"""DFlash heads, saved and drafted by Z Lab's `dflash`."""

from typing import Any

from common import (
    MASK_TOKEN,
    TARGET_LAYERS,
    TOKENS,
    VOCAB,
    Round,
    layer_config,
    load_target,
    outputs_of,
    randomize,
    sliding,
    write_expected,
)
from dflash.model import DFlashDraftModel
from torch import Tensor, nn
from transformers import Qwen3Config


def dflash(name: str, **options: Any) -> None:
    target = load_target()
    model = DFlashDraftModel(
        Qwen3Config(**layer_config(2, num_target_layers=TARGET_LAYERS, **options))
    )
    randomize(model, name)
    model.bfloat16().save_pretrained(name)
    model = DFlashDraftModel.from_pretrained(name, dtype=target.dtype)

    def draft(length: int) -> Round:
        def force_anchor(*_: object) -> Tensor:
            hook.remove()
            return nn.functional.one_hot(TOKENS[None, length - 1 : length], VOCAB).float()

        # The library takes its anchor from the prefill's logits; the next logits are the draft's.
        hook = target.lm_head.register_forward_hook(force_anchor)
        with outputs_of(target.lm_head) as outputs:
            model.spec_generate(target, TOKENS[None, : length - 1], model.block_size, None)
        logits = outputs[1][0]
        return Round(logits.argmax(-1), logits)

    write_expected(name, draft)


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
