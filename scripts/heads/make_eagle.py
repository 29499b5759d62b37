"""An EAGLE-1 head, drafted by its authors' `eagle-llm`."""

from pathlib import Path

import torch
from common import (
    EAGLE_STEPS,
    TOKENS,
    Round,
    layer_config,
    load_target,
    outputs_of,
    randomize,
    target_states,
    write_expected,
)
from eagle.model.cnets import LlamaRotaryEmbedding, Model
from eagle.model.configs import EConfig
from safetensors.torch import save_file
from transformers import LlamaConfig


def eagle1(name: str) -> None:
    target = load_target()
    # The library has no head_dim of its own.
    sizes = layer_config(1, head_dim=8)
    theta = sizes.pop("rope_theta")
    settings = EConfig(**sizes)
    # Transformers 5 fills this in, in a form that the library predates.
    settings.rope_scaling = None
    model = Model(settings)
    # This release never reads rope_theta, but its rotary class takes one.
    model.layers[0].self_attn.rotary_emb = LlamaRotaryEmbedding(sizes["head_dim"], base=theta)
    # generate() stops at token 2, which these weights never draft.
    randomize(model, f"{name}/1")
    model.embed_tokens.load_state_dict(target.model.embed_tokens.state_dict())

    def draft(length: int) -> Round:
        states = target_states(target, length)[-1][:, : length - 1]
        with outputs_of(target.lm_head) as logits:
            tokens = model.generate(
                states, TOKENS[None, :length], target.lm_head, EAGLE_STEPS, use_cache=True
            )
        return Round(torch.tensor(tokens[length:]), torch.cat(logits))

    # The library saves no config: its heads ship with a plain one-layer Llama's.
    config = LlamaConfig(**sizes, rope_theta=theta, architectures=["LlamaForCausalLM"])
    config.save_pretrained(name)
    weights = {key: weight.bfloat16() for key, weight in model.state_dict().items()}
    save_file(weights, Path(name, "model.safetensors"), {"format": "pt"})
    write_expected(name, draft)


if __name__ == "__main__":
    eagle1("eagle1")
