"""Sampling options, valid by construction."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, fields
from typing import Self

from draftwire.v1 import common_pb2

MAX_TEMPERATURE = 100.0
MAX_BIASED_TOKENS = 1024
MAX_BANNED_TOKENS = 2048  # A request's stop tokens, and the model's own.
MAX_TOP_LOGITS = 64  # For each node, on a drafter's behalf.
MAX_TOP_LOGPROBS = 20


def _check_range(name: str, value: float, low: float, high: float) -> None:
    # Written so that NaN fails too. The slack is for 0.01 after a trip through float32.
    if not low - abs(low) * 1e-7 <= value <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value:g}")


def _check_counts(logit_bias: Sized, banned_token_ids: Sized) -> None:
    if (count := len(logit_bias)) > MAX_BIASED_TOKENS:
        raise ValueError(f"logit_bias may have {MAX_BIASED_TOKENS} tokens, not {count}")
    if (count := len(banned_token_ids)) > MAX_BANNED_TOKENS:
        raise ValueError(f"{MAX_BANNED_TOKENS} tokens may be banned, not {count}")


@dataclass(frozen=True, slots=True)
class Adjustment:
    """Changes to the logits before they are sampled. common.proto describes each."""

    prompt_length: int = 0
    banned_token_ids: tuple[int, ...] = ()
    banned_until: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def __post_init__(self) -> None:
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_counts(self.logit_bias, self.banned_token_ids)
        for bias in self.logit_bias.values():
            _check_range("a logit_bias", bias, -100, 100)

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    def acts_at(self, position: int) -> bool:
        return self.has_penalties or bool(self.logit_bias) or position < self.banned_until

    @classmethod
    def from_proto(cls, message: common_pb2.Adjustment) -> Self:
        _check_counts(message.logit_bias, message.banned_token_ids)  # Before they are copied.
        return cls(
            message.prompt_length,
            tuple(message.banned_token_ids),
            message.banned_until,
            dict(message.logit_bias),
            message.repetition_penalty,
            message.frequency_penalty,
            message.presence_penalty,
        )

    def to_proto(self) -> common_pb2.Adjustment:
        return common_pb2.Adjustment(**{f.name: getattr(self, f.name) for f in fields(self)})


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    adjustment: Adjustment | None = None

    def __post_init__(self) -> None:
        _check_range("temperature", self.temperature, 0, MAX_TEMPERATURE)
        _check_range("min_p", self.min_p, 0, 1)
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p:g}")

    @classmethod
    def from_proto(cls, message: common_pb2.SamplingOptions) -> Self:
        adjusts = message.HasField("adjustment")
        return cls(
            message.temperature,
            message.top_k,
            message.top_p,
            message.seed,
            message.min_p,
            Adjustment.from_proto(message.adjustment) if adjusts else None,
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
