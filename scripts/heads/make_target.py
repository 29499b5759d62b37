"""The tiny Llama whose hidden states every head reads."""

from pathlib import Path

from common import TARGET, TARGET_LAYERS, layer_config, randomize
from transformers import LlamaConfig, LlamaForCausalLM

if __name__ == "__main__":
    sizes = layer_config(TARGET_LAYERS, intermediate_size=48, head_dim=8, rope_theta=2000.0)
    model = LlamaForCausalLM(LlamaConfig(**sizes))
    randomize(model, TARGET)
    model.bfloat16().save_pretrained(TARGET)
    Path(TARGET, "generation_config.json").unlink()
