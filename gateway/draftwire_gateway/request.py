"""A request once it has been tokenized and validated."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import xxhash
from llguidance import LLMatcher
from opentelemetry.trace import Span

from draftwire.sampling import SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES
from draftwire.v1 import common_pb2
from draftwire_gateway.formats.reasoning import ReasoningFormat
from draftwire_gateway.formats.tools import ToolFormat


class Thought(Enum):
    """Where the model's reasoning stands when its answer starts."""

    POSSIBLE = auto()
    OPEN = auto()  # The prompt has opened it.
    OVER = auto()  # It has ended or is ruled out, so a grammar holds from the first token.


@dataclass(frozen=True)
class Parsing:
    """How a chat's answer is split into reasoning, text and tool calls."""

    reasoning: ReasoningFormat
    thought: Thought
    separates: bool  # If this is False, the reasoning stays in the text.
    tool_format: ToolFormat | None  # It is None if no tool may be called.
    tools: Mapping[str, str]  # This maps each name to its schema, as JSON text.
    single_tool_call: bool
    marker_tokens: Mapping[int, str]  # The parser has to see these special tokens.
    skipped_markers: tuple[str, ...]  # Reasoning that stays in the text leaves these out.
    streams_calls: bool
    prefill: str = ""  # The client wrote this start of an answer that a grammar holds.


@dataclass(frozen=True)
class ModelVersion:
    """The weights that answer a request from its first token to its last."""

    name: str = ""
    base_id: str = ""  # This is the numerics id of the base model alone.
    adapter: str = ""  # This is the digest of a LoRA adapter, if it has one.
    weight_version: str = ""
    cache_epoch: int = 0
    lora_kernels: str = ""  # See TargetServiceInfoResponse.lora_numerics_id.

    @property
    def numerics_id(self) -> str:
        if not self.adapter:
            return self.base_id
        parts = f"{self.base_id} {self.lora_kernels} {self.adapter}"
        return hashlib.sha256(parts.encode()).hexdigest()[:16]

    def salted(self, cache_salt: bytes) -> bytes:
        """The salt scopes the prefix caches, routing and the answers that drafting copies."""
        if not (self.adapter or self.cache_epoch):
            return cache_salt
        scope = f"{self.adapter} {self.cache_epoch}".encode()
        return hashlib.blake2s(scope, key=cache_salt).digest()


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    sampling: SamplingOptions
    max_tokens: int  # It is already cut to fit the context, and is zero only for an echo.
    # The client asked for no tokens. One is sampled, so that the prompt is cached, and dropped.
    only_prefills: bool = False
    stop_strings: tuple[str, ...] = ()
    named_stops: frozenset[str] = frozenset()  # The request itself gave these stop strings.
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0
    choices: int = 1  # This is the `n` of the APIs.
    choice: int = 0  # This is an index among the choices.
    version: ModelVersion = ModelVersion()
    logprobs: int | None = None
    processed_logprobs: bool = False
    echo: bool = False
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    keeps_stop: bool = False  # The text keeps its stop string or stop token.
    hidden_stops: Mapping[int, str] | None = None  # Stop strings spell these special tokens.
    cache_salt: bytes = b""  # It is already hashed.
    priority: int = 0
    grammar: LLMatcher | None = None  # Requests share it, so match on a copy.
    parsing: Parsing | None = None
    thinking_token_budget: int | None = None  # It applies only with `parsing`.
    max_draft_nodes: int = MAX_DRAFT_NODES
    prediction: tuple[int, ...] = ()  # The client expects these tokens, so they are drafted.
    resumed_answers: tuple[tuple[int, ...], ...] = ()  # There is one for each choice.
    span: Span | None = None  # This and `request_id` are set only if the trace is sampled.
    request_id: str = ""

    def for_choice(self, choice: int) -> "Request":
        if not choice:
            return self
        # With `seed + choice`, neighbouring seeds would share most of their answers.
        seed = xxhash.xxh64_intdigest(str(choice).encode(), self.sampling.seed)
        return replace(self, choice=choice, sampling=replace(self.sampling, seed=seed))

    @property
    def resumed_tokens(self) -> tuple[int, ...]:
        return self.resumed_answers[self.choice] if self.choice < len(self.resumed_answers) else ()

    @property
    def num_prompt_logprobs(self) -> int:
        """All choices share one echo, so only the first scores the prompt."""
        is_scored = self.prompt_logprobs is not None and self.choice == 0
        return len(self.prompt) - 1 if is_scored else 0

    def sampling_at(self, position: int) -> common_pb2.SamplingOptions:
        """Leaves out an adjustment that has no effect here, since applying one is slow."""
        adjustment = self.sampling.adjustment
        return self._adjusted if adjustment and adjustment.acts_at(position) else self.unadjusted

    @cached_property
    def unadjusted(self) -> common_pb2.SamplingOptions:
        return replace(self.sampling, adjustment=None).to_proto()

    @cached_property
    def _adjusted(self) -> common_pb2.SamplingOptions:
        return self.sampling.to_proto()
