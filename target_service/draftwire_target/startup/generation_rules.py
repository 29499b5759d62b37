"""The settings of a generation config beyond sampling: each is applied, or refused by name."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftwire.sampling import LogitsAdjustment, SequenceBias
from draftwire.v1 import target_pb2

APPLIED = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)
# These change what transformers generates, except at these values.
_UNSUPPORTED: dict[str, object] = {
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "num_beams": 1,
    "token_healing": False,
    "watermarking_config": None,
    # A GGUF's reader passes these on only where they change what llama.cpp generates.
    "general.sampling.mirostat": None,
    "general.sampling.penalty_last_n": None,
    "general.sampling.sequence": None,
    "general.sampling.xtc_probability": None,
}
_UNSUPPORTED_IF_SAMPLED = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
_UNSUPPORTED_IF_GREEDY = {"penalty_alpha": 0}
UNSUPPORTED = (*_UNSUPPORTED, *_UNSUPPORTED_IF_SAMPLED, *_UNSUPPORTED_IF_GREEDY)


def apply_rules(text: target_pb2.TextConfig, settings: Mapping[str, Any]) -> None:
    """Writes the settings into `text`, whose sampling defaults are final. Raises ValueError."""
    _refuse_unsupported(settings, is_sampled=text.default_sampling.temperature > 0)
    stops = settings.get("stop_strings", [])
    text.stop_strings[:] = [stops] if isinstance(stops, str) else stops
    if text.stop_strings and not (text.tokenizer_json and all(text.stop_strings)):
        raise ValueError("stop_strings needs a tokenizer, and strings that are not empty")
    text.min_new_tokens = settings.get("min_new_tokens", 0)
    text.min_length = 0 if "min_new_tokens" in settings else settings.get("min_length", 0)

    # As in transformers, a bad word cannot take away the end of every answer.
    ends = [[token] for token in text.eos_token_ids]
    words = [tuple(word) for word in settings.get("bad_words_ids", ()) if word not in ends]
    biases = {tuple(token_ids): bias for token_ids, bias in settings.get("sequence_bias", ())}
    biases |= {word: -math.inf for word in words if len(word) != 1}
    suppressed = {*settings.get("suppress_tokens", ()), *(w[0] for w in words if len(w) == 1)}
    adjustment = replace(
        LogitsAdjustment.from_proto(text.default_sampling.adjustment),
        suppressed_token_ids=tuple(sorted(suppressed)),
        first_suppressed_token_ids=tuple(settings.get("begin_suppress_tokens", ())),
        sequence_biases=tuple(SequenceBias(*each) for each in biases.items()),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size", 0),
    )
    text.default_sampling.adjustment.CopyFrom(adjustment.to_proto())


def _refuse_unsupported(settings: Mapping[str, Any], *, is_sampled: bool) -> None:
    neutral = _UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLED if is_sampled else _UNSUPPORTED_IF_GREEDY)
    if names := [name for name, value in neutral.items() if settings.get(name, value) != value]:
        raise ValueError(
            f"draftwire cannot apply {' or '.join(names)}. To serve without, pass "
            f"--override-generation-config '{json.dumps(dict.fromkeys(names))}'"
        )
