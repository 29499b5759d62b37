"""Reads a checkpoint's tokenizer, chat template and generation config, for the gateway."""

import hashlib
import json

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, TokenizersBackend

from draftwire.sampling import Adjustment, SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_engine.checkpoint import Checkpoint, reading

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def load_tokenizer(checkpoint: Checkpoint) -> TokenizersBackend | None:
    if not any((checkpoint.folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    with reading(f"the tokenizer of {checkpoint.name}"):
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if not isinstance(tokenizer, TokenizersBackend):
            raise TypeError(f"{type(tokenizer).__name__} has no form in the tokenizers library")
    return tokenizer


def fingerprint(tokenizer: TokenizersBackend | None) -> str:
    """Leaves out added tokens: a family's models differ in those, and can draft for each other."""
    if tokenizer is None:
        return ""
    vocabulary = sorted(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).items())
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def read_text_config(
    checkpoint: Checkpoint, tokenizer: TokenizersBackend | None
) -> target_pb2.TextConfig:
    with reading(f"the generation config of {checkpoint.name}"):
        generation = _generation_config(checkpoint)
        eos = generation.eos_token_id
        text = target_pb2.TextConfig(
            eos_token_ids=[eos] if isinstance(eos, int) else eos,
            default_sampling=_default_sampling(generation).to_proto(),
            max_new_tokens=generation.max_new_tokens,
        )
    if tokenizer is not None:
        text.tokenizer_json = tokenizer.backend_tokenizer.to_str()
        text.special_tokens.update(tokenizer.special_tokens_map)
        template = tokenizer.chat_template or ""
        text.chat_template = template.get("default", "") if isinstance(template, dict) else template
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in text.eos_token_ids:
            text.eos_token_ids.append(tokenizer.eos_token_id)
    return text


def _generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    if (checkpoint.folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(checkpoint.folder)
    fields, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
    return GenerationConfig(
        eos_token_id=(fields.get("text_config", {}) | fields).get("eos_token_id")
    )


def _default_sampling(generation: GenerationConfig) -> SamplingOptions:
    adjustment = Adjustment(repetition_penalty=generation.repetition_penalty or 1.0)
    if not generation.do_sample:
        return SamplingOptions(adjustment=adjustment)
    temperature = 1.0 if generation.temperature is None else generation.temperature
    return SamplingOptions(
        temperature,
        top_k=max(generation.top_k or 0, 0),
        top_p=generation.top_p or 1.0,
        min_p=generation.min_p or 0.0,
        adjustment=adjustment,
    )
