"""A gateway's settings."""

from dataclasses import dataclass

ACCEPT_RULES = ("shared-noise", "rejection")


@dataclass(frozen=True, kw_only=True)
class GatewayOptions:
    target_address: str
    draft_address: str | None = None
    num_speculative_tokens: int | None = None  # None lets the policy choose.
    overlap: bool = True  # Where the workers share no processor.
    accept: str = ACCEPT_RULES[0]
    max_num_seqs: int = 64
    max_waiting_requests: int = 1024
    draft_timeout: float = 0.5  # Seconds, on top of what the target would take for the same rows.
    target_timeout: float = 30.0  # Seconds that requests wait for a lost target.
    conversation_timeout: float = 300.0  # Seconds that an idle conversation's KV is held.
