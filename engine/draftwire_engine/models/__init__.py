"""The model families, and which one a checkpoint belongs to."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.models.decilm import DeciLm
from draftwire_engine.models.deepseek import DeepseekV3, DeepseekV32, Glm5, KimiK25
from draftwire_engine.models.family import Family
from draftwire_engine.models.gemma3 import Gemma3, MultimodalGemma3
from draftwire_engine.models.gemma4 import Gemma4, MultimodalGemma4
from draftwire_engine.models.glm4_moe import Glm4Moe
from draftwire_engine.models.gpt_oss import GptOss
from draftwire_engine.models.granite import Granite, GraniteMoe
from draftwire_engine.models.granite_hybrid import GraniteHybrid
from draftwire_engine.models.hf_config import architecture_in
from draftwire_engine.models.llama import Llama
from draftwire_engine.models.minimax import MiniMaxM2
from draftwire_engine.models.mistral import Ministral3, Mistral, Mistral3, Mixtral
from draftwire_engine.models.nemotron_h import NemotronH
from draftwire_engine.models.phi3 import Phi3
from draftwire_engine.models.qwen import MiMo, Qwen2, Qwen3, Qwen3Moe, Qwen3Vl, Qwen3VlMoe
from draftwire_engine.models.qwen_hybrid import Qwen3Next, Qwen35, Qwen35Moe
from draftwire_engine.models.smollm3 import SmolLM3
from draftwire_engine.options import EngineOptions
from draftwire_engine.unsupported import refuse_if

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
    "GraniteMoeHybridForCausalLM": GraniteHybrid,
    "NemotronHForCausalLM": NemotronH,
    "DeciLMForCausalLM": DeciLm,
    "MiMoForCausalLM": MiMo,
    "GptOssForCausalLM": GptOss,
    "Glm4MoeForCausalLM": Glm4Moe,
    "DeepseekV3ForCausalLM": DeepseekV3,
    "DeepseekV32ForCausalLM": DeepseekV32,
    "GlmMoeDsaForCausalLM": Glm5,
    "KimiK25ForConditionalGeneration": KimiK25,
    "Kimi_K25ForConditionalGeneration": KimiK25,
    "SmolLM3ForCausalLM": SmolLM3,
    "Phi3ForCausalLM": Phi3,
    "Gemma3ForCausalLM": Gemma3,
    "Gemma3ForConditionalGeneration": MultimodalGemma3,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": MultimodalGemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": MultimodalGemma4,
}
# This is transformers' class for each `model_type`.
_ARCHITECTURES = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES | MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# These models bring code of their own, which is never run. Each is parsed as another model_type.
_PARSED_AS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2", "nemotron-nas": "llama"}
_OWN_CLASSES = {"mimo": "MiMoForCausalLM", "nemotron-nas": "DeciLMForCausalLM"}
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
# An unsupported model needs one of these features if a config key matches its regex.
_FEATURES = {
    "an encoder": "is_encoder_decoder$",
    "Mamba-1 layers": "(mamba_dt|time_step)_rank$",
    "soft-capped attention scores": "attn_logit_softcapping$",
    "chunked attention": "attention_chunk_size$",
    "ALiBi": "alibi$",
    "compressed attention": "compress_ratios$",
    "hyper-connections": "hc_mult$",
    "block-sparse attention": "sparse_attention_config$",
    "Kimi delta attention": "linear_attn_config$",
    "attention residuals": "attn_res_block_size$",
    "value heads that are narrower than their keys": "swa_v_head_dim$",
}
# Beside these keys, the one above is left over. Mamba-2 has groups, and MiMo-V2's window slides.
_OVERRULED_BY = {"Mamba-1 layers": "n_groups", "chunked attention": "sliding_window"}
_READ = WeakKeyDictionary[Checkpoint, dict[tuple[str, int | None], Family]]()


def read_family(checkpoint: Checkpoint, options: EngineOptions | None = None) -> Family:
    """Reads no weight. A checkpoint's config is parsed once, however many callers ask."""
    options = options or EngineOptions()
    key, families = (options.dtype, options.max_model_len), _READ.setdefault(checkpoint, {})
    if key not in families:
        with reading(f"the config of {checkpoint.name}"):
            families[key] = _read_family(checkpoint, options)
    return families[key]


def _read_family(checkpoint: Checkpoint, options: EngineOptions) -> Family:
    fields, quantization = checkpoint.fields, checkpoint.quantization
    architecture = architecture_in(fields)
    if architecture in ("unnamed", "LLaMAForCausalLM"):  # The first Llama was spelled that way.
        architecture = _ARCHITECTURES.get(str(fields.get("model_type")), architecture)
    if architecture not in _FAMILIES:
        raise StartupError(
            f"{checkpoint.name} has the architecture {architecture}, {_what_is_missing(fields)}"
        )
    source = _parse_config(fields)
    # Where the two disagree, transformers goes by `model_type` and not by `architectures`.
    architecture = _OWN_CLASSES.get(fields["model_type"]) or _ARCHITECTURES.get(
        source.model_type, ""
    )
    refuse_if(f"the model_type {source.model_type}", architecture not in _FAMILIES)
    text = source.get_text_config()
    refuse_if("bidirectional attention (is_causal)", not getattr(text, "is_causal", True))
    if quantization and not (source.dtype or text.dtype):  # gpt-oss is published with no dtype.
        source.dtype = quantization.float_dtype
    return _FAMILIES[architecture](source, options.dtype, options.max_model_len)


def _what_is_missing(fields: dict[str, Any]) -> str:
    if not architecture_in(fields).endswith(("unnamed", *_GENERATORS)):
        return "which is no causal language model that draftwire knows"
    settings = fields | (fields.get("text_config") or {})
    used = [key for key, value in settings.items() if value]
    missing = [name for name, keys in _FEATURES.items() if any(re.match(keys, x) for x in used)]
    missing = [name for name in missing if _OVERRULED_BY.get(name) not in used]
    return f"for which draftwire lacks {' and '.join(missing) or 'a model family'}"


def _parse_config(fields: dict[str, Any]) -> PreTrainedConfig:
    if "model_type" not in fields:
        raise ValueError("it has no model_type")
    if kind := _PARSED_AS.get(fields["model_type"]):
        # DeciLM has null here, since each of its layers has a size of its own.
        fields = fields | {
            "model_type": kind,
            "intermediate_size": fields.get("intermediate_size") or 0,
        }
    # Only from_pretrained knows that a Mistral with layer_types is a Ministral. It needs a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config
