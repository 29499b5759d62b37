"""A gateway's settings. `draftwire gateway --help` describes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftwire.tls import Tls

ACCEPT_RULES = ("shared-noise", "rejection")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    target_addresses: Sequence[str]
    draft_addresses: Sequence[str] = ()
    worker_tls: Tls | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    share_cache_across_keys: bool = False
    num_speculative_tokens: int | None = None
    overlap: bool = True
    accept: str = ACCEPT_RULES[0]
    logprobs_mode: str = LOGPROBS_MODES[0]
    allowed_weights_path: str | None = None
    seed: int | None = None
    reasoning_parser: str = "auto"
    tool_call_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_num_seqs: int = 64
    max_waiting_requests: int = 1024
    draft_timeout: float = 0.5
    target_timeout: float = 30.0
    conversation_timeout: float = 300.0
