"""Reads a checkpoint's tokenizer, chat template and generation config, for the gateway."""

import hashlib
import json

from jinja2 import TemplateSyntaxError
from transformers import GenerationConfig, TokenizersBackend
from transformers.utils.chat_template_utils import render_jinja_template

from draftwire.errors import StartupError
from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_engine.checkpoint.interface import Checkpoint, reading


def load_tokenizer(checkpoint: Checkpoint) -> TokenizersBackend | None:
    with reading(f"the tokenizer of {checkpoint.name}"):
        return checkpoint.tokenizer()


def fingerprint(tokenizer: TokenizersBackend | None) -> str:
    """Leaves out added tokens: a family's models differ in those, and can draft for each other."""
    if tokenizer is None:
        return ""
    backend = tokenizer.backend_tokenizer
    ids = range(backend.get_vocab_size(with_added_tokens=False))
    vocabulary = list(map(backend.model.id_to_token, ids))
    return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def read_text_config(
    checkpoint: Checkpoint, tokenizer: TokenizersBackend | None
) -> target_pb2.TextConfig:
    with reading(f"the generation config of {checkpoint.name}"):
        generation = checkpoint.generation_config()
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
    """A broken template must fail at start, or every chat request would be blamed for it."""
    # A Git LFS pointer would parse, so this call refuses it.
    checkpoint.small_file("chat_template.jinja")
    what = f"the chat template of {checkpoint.name}"
    with reading(what):
        try:
            render_jinja_template(conversations=[], chat_template=template)
        except TemplateSyntaxError as error:
            raise StartupError(
                f"{what} does not parse, at line {error.lineno}: {error.message}"
            ) from error


def _as_json(generation: GenerationConfig) -> str:
    settings = generation.to_diff_dict()
    settings.pop("transformers_version", None)  # It is the installed one, and not the model's.
    return json.dumps(settings, sort_keys=True, default=str)


def _default_sampling(generation: GenerationConfig) -> SamplingOptions:
    adjustment = LogitsAdjustment(repetition_penalty=generation.repetition_penalty or 1.0)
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
