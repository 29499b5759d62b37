"""The model families, and which one a checkpoint belongs to."""

import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.reader import Checkpoint, reading
from draftwire_engine.config import architecture_in, read_fields, refuse_if
from draftwire_engine.models.deepseek import DeepseekV3, DeepseekV32, KimiK25
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma4 import Gemma4, MultimodalGemma4
from draftwire_engine.models.glm4_moe import Glm4Moe
from draftwire_engine.models.gpt_oss import GptOss
from draftwire_engine.models.granite import Granite, GraniteMoe
from draftwire_engine.models.llama import Llama
from draftwire_engine.models.minimax import MiniMaxM2
from draftwire_engine.models.mistral import Ministral3, Mistral, Mistral3, Mixtral
from draftwire_engine.models.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from draftwire_engine.models.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe

_FAMILIES: dict[str, type[Family]] = {
    "LlamaForCausalLM": Llama,
    "MistralForCausalLM": Mistral,
    "MinistralForCausalLM": Mistral,
    "Ministral3ForCausalLM": Ministral3,
    "Mistral3ForConditionalGeneration": Mistral3,
    "MixtralForCausalLM": Mixtral,
    "Qwen2ForCausalLM": Qwen2,
    "Qwen3ForCausalLM": Qwen3,
    "Qwen3MoeForCausalLM": Qwen3Moe,
    "Qwen3VLForConditionalGeneration": Qwen3Vl,
    "Qwen3VLMoeForConditionalGeneration": Qwen3VlMoe,
    "Qwen3NextForCausalLM": Qwen3Next,
    "Qwen3_5ForCausalLM": Qwen35,
    "Qwen3_5ForConditionalGeneration": Qwen35,
    "Qwen3_5MoeForCausalLM": Qwen35Moe,
    "Qwen3_5MoeForConditionalGeneration": Qwen35Moe,
    "MiniMaxM2ForCausalLM": MiniMaxM2,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
    "GptOssForCausalLM": GptOss,
    "Glm4MoeForCausalLM": Glm4Moe,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "GlmMoeDsaForCausalLM": DeepseekV32,
    "KimiK25ForConditionalGeneration": KimiK25,
    "Kimi_K25ForConditionalGeneration": KimiK25,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": MultimodalGemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": MultimodalGemma4,
}
# transformers' class for each `model_type`.
_ARCHITECTURES = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def read_family(checkpoint: Checkpoint, dtype: str = "auto") -> Family:
    architecture = architecture_in(fields := read_fields(checkpoint))
    if architecture in ("unnamed", "LLaMAForCausalLM"):  # The first Llama's spelling.
        architecture = _ARCHITECTURES.get(str(fields.get("model_type")), architecture)
    if architecture not in _FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {architecture}; "
            f"draftwire runs {', '.join(_FAMILIES)}"
        )
    with reading(f"the config of {checkpoint.name}"):
        source = _read_config(checkpoint, fields)
        # Where the two disagree, transformers goes by `model_type` and not by `architectures`.
        architecture = _ARCHITECTURES.get(source.model_type, "")
        refuse_if(f"the model_type {source.model_type}", architecture not in _FAMILIES)
        text = source.get_text_config()
        refuse_if("bidirectional attention (is_causal)", not getattr(text, "is_causal", True))
        if checkpoint.quantization and not (source.dtype or text.dtype):  # As gpt-oss is published.
            source.dtype = checkpoint.quantization.float_dtype
        return _FAMILIES[architecture](source, dtype)


def _read_config(checkpoint: Checkpoint, fields: dict[str, Any]) -> PreTrainedConfig:
    config: PreTrainedConfig
    if fields.get("model_type") == "kimi_k2":  # Its own code is a copy of DeepSeek V3's.
        fields = fields | {"model_type": "deepseek_v3"}
    elif checkpoint.small_file("config.json") and not checkpoint.config_overrides:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return config
    # Through a file, since only from_pretrained knows that a Mistral with layer_types is Ministral.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config
