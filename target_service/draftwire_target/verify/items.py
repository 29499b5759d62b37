"""Checks a VerifyItem, so that nothing unchecked reaches a kernel."""

from dataclasses import dataclass

from draftwire.sampling import MAX_BANNED_TOKENS, MAX_TOP_LOGITS, MAX_TOP_LOGPROBS
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2
from draftwire.worker.sequence_table import Update, check_token_ids


@dataclass(slots=True)
class CheckedItem:
    update: Update
    tree: TokenTree | None  # It is None for a prompt chunk.
    masks: list[bytes]
    top_logits: int
    logprobs: int | None
    scored_token_ids: list[int]
    returns_hidden_states: bool
    processed_logprobs: bool


def check_item(update: Update, message: target_pb2.VerifyItem, vocab_size: int) -> CheckedItem:
    """Raises Refusal or ValueError."""
    tree = TokenTree.from_proto(message.tree)
    _check_outputs(message, vocab_size)
    if message.masks:
        _check_masks(message, vocab_size)
    if tree.draws and not update.sampling.temperature:
        raise ValueError("draws need a temperature above zero")
    scored_token_ids = message.scored_token_ids[:]
    token_ids = [*scored_token_ids, tree.highest_token]
    if adjustment := update.sampling.adjustment:
        token_ids += [*adjustment.banned_token_ids, *adjustment.logit_bias]
    check_token_ids(token_ids, vocab_size)
    return CheckedItem(
        update,
        tree if message.HasField("tree") else None,
        message.masks[:],
        message.top_logits,
        message.logprobs if message.HasField("logprobs") else None,
        scored_token_ids,
        message.return_aux_hidden_states,
        message.processed_logprobs,
    )


def _check_outputs(message: target_pb2.VerifyItem, vocab_size: int) -> None:
    if message.top_logits > (most := min(MAX_TOP_LOGITS, vocab_size)):
        raise ValueError(f"top_logits is at most {most}")
    if message.logprobs > MAX_TOP_LOGPROBS:
        raise ValueError(f"logprobs is at most {MAX_TOP_LOGPROBS}")
    if len(message.stop_token_ids) > MAX_BANNED_TOKENS:
        raise ValueError(f"an item has at most {MAX_BANNED_TOKENS} stop tokens")
    before_root = len(message.update.token_ids) - message.HasField("tree")
    if len(message.scored_token_ids) > (before_root if message.HasField("logprobs") else 0):
        raise ValueError("scored tokens need logprobs, and each a row before the root")


def _check_masks(message: target_pb2.VerifyItem, vocab_size: int) -> None:
    masks, mask_bytes = message.masks, -(-vocab_size // 8)
    if len(masks) != message.HasField("tree") + len(message.tree.parents):
        raise ValueError("masks come one for the root and one for each node")
    if any(len(mask) not in (0, mask_bytes) for mask in masks):
        raise ValueError(f"a mask has {mask_bytes} bytes, or none")
