"""Reads a checkpoint's tokenizer, chat template and generation config, for the gateway."""

import hashlib
import json

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from draftwire.errors import StartupError
from draftwire.sampling import Adjustment, SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_engine.checkpoint.files import VOCABULARIES
from draftwire_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from draftwire_engine.checkpoint.gguf.tokenizer import build_tokenizer, generation_config
from draftwire_engine.checkpoint.kimi_tokenizer import load_kimi_tokenizer
from draftwire_engine.checkpoint.reader import Checkpoint, reading

# Tekken, Mistral's tokenizer, reserves this many ids. Its byte-level vocabulary follows.
_TEKKEN_SPECIAL_TOKENS = 1000
_ZERO_BYTE = "\u0100"


def load_tokenizer(checkpoint: Checkpoint) -> TokenizersBackend | None:
    if isinstance(checkpoint, GgufCheckpoint):
        with reading(f"the tokenizer of {checkpoint.name}"):
            return build_tokenizer(checkpoint.metadata)
    if not any(map(checkpoint.small_file, VOCABULARIES)):
        with reading(f"the tokenizer of {checkpoint.name}"):
            return load_kimi_tokenizer(checkpoint)
    checkpoint.small_file("tokenizer_config.json")  # Refuses a Git LFS pointer by name.
    with reading(f"the tokenizer of {checkpoint.name}"):
        tokenizer = _load(checkpoint, fix_mistral_regex=False)
        # Tekken was published with the wrong regex. transformers applies its fix to any large
        # tokenizer of a Mistral model, which would break one that is not Tekken.
        is_tekken = tokenizer.backend_tokenizer.token_to_id(_ZERO_BYTE) == _TEKKEN_SPECIAL_TOKENS
        return _load(checkpoint, fix_mistral_regex=True) if is_tekken else tokenizer


def _load(checkpoint: Checkpoint, *, fix_mistral_regex: bool) -> TokenizersBackend:
    tokenizer = AutoTokenizer.from_pretrained(
        checkpoint.folder,
        trust_remote_code=False,
        mistral_format=False,  # Or, where mistral-common is installed, it returns that library's.
        fix_mistral_regex=fix_mistral_regex,
    )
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
            generation_config=_as_json(generation),
        )
    if tokenizer is not None:
        text.tokenizer_json = tokenizer.backend_tokenizer.to_str()
        text.special_tokens.update(tokenizer.special_tokens_map)
        template = tokenizer.chat_template or ""
        named = template if isinstance(template, dict) else {"default": template}
        text.chat_template = named.get("default", "")
        text.tool_use_template = named.get("tool_use", "")
        for each in (text.chat_template, text.tool_use_template):
            _check_template(checkpoint, each)
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in text.eos_token_ids:
            text.eos_token_ids.append(tokenizer.eos_token_id)
    return text


def _check_template(checkpoint: Checkpoint, template: str) -> None:
    """Otherwise each chat request would fail, as if by its own fault."""
    checkpoint.small_file("chat_template.jinja")  # A Git LFS pointer is a valid template.
    what = f"the chat template of {checkpoint.name}"
    with reading(what):
        try:
            render_jinja_template(conversations=[], chat_template=template)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"{what} does not parse, at line {error.lineno}: {error.message}"
            ) from error


def _generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    if isinstance(checkpoint, GgufCheckpoint):
        return generation_config(checkpoint.metadata)
    if checkpoint.small_file("generation_config.json"):
        return GenerationConfig.from_pretrained(checkpoint.folder)
    fields, _ = PreTrainedConfig.get_config_dict(checkpoint.folder)
    # Older checkpoints keep these settings in config.json, and transformers reads them there.
    known = GenerationConfig().to_dict().keys()
    settings = {name: value for name, value in fields.items() if name in known}
    eos = (fields.get("text_config", {}) | fields).get("eos_token_id")
    return GenerationConfig(**settings | {"eos_token_id": eos})


def _as_json(generation: GenerationConfig) -> str:
    settings = generation.to_diff_dict()
    settings.pop("transformers_version", None)  # It is the installed one, and not the model's.
    return json.dumps(settings, sort_keys=True, default=str)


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
