"""Sampling options, valid by construction."""

from dataclasses import dataclass
from typing import Self

from draftwire.v1 import common_pb2

MAX_TEMPERATURE = 100.0


@dataclass(frozen=True, slots=True)
class SamplingOptions:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        # Written so that NaN fails too.
        if not 0 <= self.temperature <= MAX_TEMPERATURE:
            raise ValueError(
                f"temperature must be from 0 to {MAX_TEMPERATURE:g}, not {self.temperature:g}"
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p:g}")

    @classmethod
    def from_proto(cls, message: common_pb2.SamplingOptions) -> Self:
        return cls(message.temperature, message.top_k, message.top_p, message.seed)

    def to_proto(self) -> common_pb2.SamplingOptions:
        return common_pb2.SamplingOptions(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, seed=self.seed
        )
