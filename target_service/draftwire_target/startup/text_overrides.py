"""vLLM's flags that replace a checkpoint's chat template and generation config."""

import json
from pathlib import Path
from typing import Any

from draftwire.errors import StartupError
from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_engine.checkpoint.files import template_text
from draftwire_engine.checkpoint.interface import reading
from draftwire_target.startup import generation_rules

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_OVERRIDABLE = (*_SAMPLING_KEYS, "max_new_tokens", *generation_rules.APPLIED)


def read_chat_template(file_or_text: str) -> str:
    with reading(f"--chat-template {file_or_text}"):
        return template_text(file_or_text)


def override_generation(text: target_pb2.TextConfig, source: str, overrides: dict[str, Any]) -> int:
    """Changes `text`'s defaults. Returns the limit on every answer's tokens, or 0 for none."""
    if unknown := sorted(overrides.keys() - {*_OVERRIDABLE, *generation_rules.UNSUPPORTED}):
        raise StartupError(
            f"--override-generation-config takes {', '.join(_OVERRIDABLE)}, not {unknown[0]}"
        )
    fields: dict[str, Any] = {}
    if source == "auto":
        own = SamplingOptions.from_proto(text.default_sampling)
        fields = json.loads(text.generation_config or "{}")
        fields.pop("max_new_tokens", None)  # The checkpoint's is a default, and no limit.
        fields |= {key: getattr(own, key) for key in _SAMPLING_KEYS[:-1]}
        fields["repetition_penalty"] = (own.adjustment or LogitsAdjustment()).repetition_penalty
    else:
        text.max_new_tokens = 0
    if source not in ("auto", "vllm"):
        with reading(f"--generation-config {source}"):
            path = Path(source, "generation_config.json").expanduser()
            fields = dict(json.loads(path.read_bytes()))
            eos = fields.get("eos_token_id")
            ends = [eos] if isinstance(eos, int) else eos or []
            text.eos_token_ids.extend(sorted(set(ends) - set(text.eos_token_ids)))
    given = {key: value for key, value in (fields | overrides).items() if value is not None}
    with reading("the generation config, with --override-generation-config"):
        sampling = SamplingOptions(
            given.get("temperature", 1.0),  # vLLM samples whatever `do_sample` says.
            top_k=max(given.get("top_k", 0), 0),
            top_p=given.get("top_p", 1.0),
            min_p=given.get("min_p", 0.0),
            adjustment=LogitsAdjustment(repetition_penalty=given.get("repetition_penalty", 1.0)),
        )
        text.default_sampling.CopyFrom(sampling.to_proto())
        generation_rules.apply_rules(text, given)
        limit: int = given.get("max_new_tokens", 0)
        if limit or "max_new_tokens" in overrides:
            text.max_new_tokens = limit
    return limit
