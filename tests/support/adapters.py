"""Random adapters, saved by PEFT itself."""

from copy import deepcopy
from dataclasses import replace

import torch
from peft import LoraConfig, get_peft_model

from tests.support.engines import run, segment

PROMPT = list(range(3, 300, 8))
# Qwen3-Next's modules, named so that PEFT does not take the routed experts too.
HYBRID_MODULES = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "k_proj", "o_proj"]
HYBRID_MODULES += ["shared_expert.up_proj", "shared_expert.down_proj"]


def save_adapter(model, folder, *, seed=0, safe_serialization=True, **settings):
    """Returns the folder, and PEFT's logprobs after each token of PROMPT, computed in f32."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = get_peft_model(deepcopy(model).float(), LoraConfig(**defaults | settings)).eval()
    adapted.save_pretrained(folder, safe_serialization=safe_serialization)
    with torch.no_grad():
        return str(folder), adapted(input_ids=torch.tensor([PROMPT])).logits[0].log_softmax(1)


def prompt_segment(engine, owner, slot, prompt=PROMPT):
    return replace(segment(engine, owner, 0, prompt), lora_slot=slot, scored_rows=len(prompt) - 1)


def prompt_logits(engine, slot):
    logits = run(engine, prompt_segment(engine, "prompt", slot))
    engine.pool.release("prompt")
    return logits
