"""A gateway's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from draftwire.tls import Tls

ACCEPT_RULES = ("shared-noise", "rejection")
LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs")


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    target_addresses: Sequence[str]  # Each is HOST:PORT, and its host may resolve to several.
    draft_addresses: Sequence[str] = ()
    worker_tls: Tls | None = None
    api_keys: Sequence[str] = field(default=(), repr=False)
    share_cache_across_keys: bool = False
    num_speculative_tokens: int | None = None  # None lets the policy choose.
    overlap: bool = True  # Where the workers share no processor.
    accept: str = ACCEPT_RULES[0]
    logprobs_mode: str = LOGPROBS_MODES[0]
    allowed_weights_path: str | None = None  # Without it, no caller can change anything.
    seed: int | None = None  # Of the seeds that are drawn for requests without one.
    reasoning_parser: str = "auto"  # Or a format's name. "none" leaves thoughts in the text.
    tool_call_parser: str | None = None  # None chooses from the checkpoint.
    default_chat_template_kwargs: dict[str, Any] | None = None
    allowed_origins: Sequence[str] = ()  # CORS, which is off without any.
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    max_num_seqs: int = 64  # On each target.
    max_waiting_requests: int = 1024
    draft_timeout: float = 0.5  # Seconds, on top of what the target would take for the same rows.
    target_timeout: float = 30.0  # Seconds that requests wait when no target is left.
    conversation_timeout: float = 300.0  # Seconds that an idle conversation's KV is held.
