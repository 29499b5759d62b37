"""Sampling options, valid by construction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

from draftwire.v1 import common_pb2

MAX_TEMPERATURE = 100.0
MAX_BIASED_TOKENS = 1024
MAX_BANNED_TOKENS = 2048  # This covers a request's stop tokens and the model's own.
MAX_SUPPRESSED_TOKENS = 1 << 18
MAX_ALLOWED_TOKENS = 1 << 19
MAX_SEQUENCE_BIASES = 4096
MAX_TOP_LOGITS = 64  # A gateway may ask for this many at each node.
MAX_TOP_LOGPROBS = 20


class OptionError(ValueError):
    """`option` names the option whose value is at fault."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option} {problem}")
        self.option = option


def _check_range(name: str, value: float, low: float, high: float) -> None:
    # It is written so that NaN fails too. The slack is for 0.01 after a trip through float32.
    if not low - abs(low) * 1e-7 <= value <= high:
        raise OptionError(name, f"must be from {low:g} to {high:g}, not {value:g}")


def _check_counts(adjustment: "LogitsAdjustment | common_pb2.LogitsAdjustment") -> None:
    if (count := len(adjustment.logit_bias)) > MAX_BIASED_TOKENS:
        raise OptionError("logit_bias", f"may have {MAX_BIASED_TOKENS} tokens, not {count}")
    if (count := len(adjustment.banned_token_ids)) > MAX_BANNED_TOKENS:
        raise ValueError(f"{MAX_BANNED_TOKENS} tokens may be banned, not {count}")
    count = len(adjustment.suppressed_token_ids) + len(adjustment.first_suppressed_token_ids)
    if count > MAX_SUPPRESSED_TOKENS:
        raise ValueError(f"{MAX_SUPPRESSED_TOKENS} tokens may be suppressed, not {count}")
    if (count := len(adjustment.allowed_token_ids)) > MAX_ALLOWED_TOKENS:
        raise ValueError(f"{MAX_ALLOWED_TOKENS} tokens may be allowed, not {count}")
    if (count := len(adjustment.sequence_biases)) > MAX_SEQUENCE_BIASES:
        raise ValueError(f"{MAX_SEQUENCE_BIASES} sequences may be banned or biased, not {count}")


class SequenceBias(NamedTuple):
    token_ids: tuple[int, ...]
    bias: float


@dataclass(frozen=True, slots=True)
class LogitsAdjustment:
    """Changes to the logits before they are sampled. common.proto describes each."""

    prompt_length: int = 0
    banned_token_ids: tuple[int, ...] = ()
    banned_until: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    suppressed_token_ids: tuple[int, ...] = ()
    first_suppressed_token_ids: tuple[int, ...] = ()
    sequence_biases: tuple[SequenceBias, ...] = ()
    no_repeat_ngram_size: int = 0
    allowed_token_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_counts(self)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100)
        if not all(token_ids and bias < math.inf for token_ids, bias in self.sequence_biases):
            raise ValueError("a banned or biased sequence needs a token, and a bias below infinity")

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def reads_context_at(self, position: int) -> bool:
        """Whether it depends on the order of the tokens before the position, or on their number."""
        is_first = self.first_suppressed_token_ids and position <= self.prompt_length
        return bool(is_first or self.sequence_biases or self.no_repeat_ngram_size)

    def acts_at(self, position: int) -> bool:
        filters = self.suppressed_token_ids or self.allowed_token_ids
        always = self.has_penalties or self.logit_bias or filters
        return bool(always) or position < self.banned_until or self.reads_context_at(position)

    @classmethod
    def from_proto(cls, message: common_pb2.LogitsAdjustment) -> Self:
        _check_counts(message)  # Oversized lists are never copied.
        return cls(
            message.prompt_length,
            tuple(message.banned_token_ids),
            message.banned_until,
            dict(message.logit_bias),
            message.repetition_penalty,
            message.frequency_penalty,
            message.presence_penalty,
            tuple(message.suppressed_token_ids),
            tuple(message.first_suppressed_token_ids),
            tuple(SequenceBias(tuple(b.token_ids), b.bias) for b in message.sequence_biases),
            message.no_repeat_ngram_size,
            tuple(message.allowed_token_ids),
        )

    def to_proto(self) -> common_pb2.LogitsAdjustment:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["sequence_biases"] = [each._asdict() for each in self.sequence_biases]
        return common_pb2.LogitsAdjustment(**values)


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    adjustment: LogitsAdjustment | None = None

    def __post_init__(self) -> None:
        _check_range("temperature", self.temperature, 0, MAX_TEMPERATURE)
        _check_range("min_p", self.min_p, 0, 1)
        if not 0 < self.top_p <= 1:
            raise OptionError("top_p", f"must be above 0 and at most 1, not {self.top_p:g}")

    @classmethod
    def from_proto(cls, message: common_pb2.SamplingOptions) -> Self:
        adjusts = message.HasField("adjustment")
        return cls(
            message.temperature,
            message.top_k,
            message.top_p,
            message.seed,
            message.min_p,
            LogitsAdjustment.from_proto(message.adjustment) if adjusts else None,
        )

    def to_proto(self) -> common_pb2.SamplingOptions:
        return common_pb2.SamplingOptions(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            min_p=self.min_p,
            adjustment=self.adjustment.to_proto() if self.adjustment else None,
        )
