"""Checks a VerifyItem, so that nothing unchecked reaches a kernel."""

from dataclasses import dataclass

from draftwire.ledger import Refusal, Update
from draftwire.sampling import MAX_TOP_LOGPROBS
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2

MAX_TOP_LOGITS = 64


@dataclass(frozen=True, slots=True)
class Item:
    update: Update
    tree: TokenTree | None  # None for a prompt chunk.
    masks: list[bytes]
    top_logits: int
    logprobs: int | None
    scored_token_ids: list[int]
    features: bool


def check_item(update: Update, message: target_pb2.VerifyItem, vocab_size: int) -> Item:
    try:
        tree = TokenTree.from_proto(message.tree)
    except ValueError as error:
        raise Refusal.invalid(error) from error
    item = Item(
        update,
        tree if message.HasField("tree") else None,
        list(message.masks),
        message.top_logits,
        message.logprobs if message.HasField("logprobs") else None,
        list(message.scored_token_ids),
        message.features,
    )
    if fault := _fault(item, tree, vocab_size):
        raise Refusal.invalid(fault)
    return item


def _fault(item: Item, tree: TokenTree, vocab_size: int) -> str | None:
    update, mask_bytes = item.update, -(-vocab_size // 8)
    token_ids = [*update.token_ids, *item.scored_token_ids, tree.highest_token]
    if adjustment := update.sampling.adjustment:
        token_ids += [*adjustment.banned_token_ids, *adjustment.logit_bias]
    if max(token_ids) >= vocab_size:
        return f"token ids must be below {vocab_size}"
    if item.top_logits > min(MAX_TOP_LOGITS, vocab_size):
        return f"top_logits is at most {min(MAX_TOP_LOGITS, vocab_size)}"
    if (item.logprobs or 0) > MAX_TOP_LOGPROBS:
        return f"logprobs is at most {MAX_TOP_LOGPROBS}"
    scorable = 0 if item.logprobs is None else len(update.token_ids) - (item.tree is not None)
    if len(item.scored_token_ids) > scorable:
        return "scored tokens need logprobs, and each a row before the root"
    if item.masks and (item.tree is None or len(item.masks) != 1 + len(tree)):
        return "masks come one for the root and one for each node"
    if any(len(mask) not in (0, mask_bytes) for mask in item.masks):
        return f"a mask has {mask_bytes} bytes, or none"
    if tree.draws and not update.sampling.temperature:
        return "draws need a temperature above zero"
    return None
