"""Reads a ProposeItem, and refuses one that makes no sense."""

import math

from draftwire.ledger import Refusal, Update
from draftwire.tree import MAX_DRAFT_NODES, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.interface import Ahead, DraftJob, Price, Verified

MAX_OUTCOMES = 64


def read_job(update: Update, item: draft_pb2.ProposeItem, price: Price) -> DraftJob:
    if item.node_budget > MAX_DRAFT_NODES:
        raise Refusal.invalid(f"node_budget is at most {MAX_DRAFT_NODES}")
    if item.draw and not (item.vocab_size and update.sampling.temperature):
        raise Refusal.invalid("a draw needs a vocab_size, and a temperature above zero")
    if not all(0 <= each < math.inf for each in price):
        raise Refusal.invalid(
            "tokens_per_second, least_chance and spare_seconds are finite and not negative"
        )
    if item.features.rows and item.features.start != max(update.start - 1, 0):
        raise Refusal.invalid("features start at the position before the update's first token")
    return DraftJob(
        update,
        item.node_budget,
        item.chain,
        item.vocab_size if item.draw else 0,
        price,
        _read_verified(item.verified, update) if item.HasField("verified") else None,
        _read_ahead(item) if item.HasField("ahead") else None,
        item.features.rows,
    )


def _read_verified(verified: draft_pb2.Verified, update: Update) -> Verified:
    if not 0 < verified.length <= update.end:
        raise Refusal.invalid("a verified tree's root is one of the sequence's tokens")
    return Verified(verified.length, _read_tree(verified.tree), verified.top_logits)


def _read_ahead(item: draft_pb2.ProposeItem) -> Ahead:
    if item.draw or item.ahead.tree.draws:
        raise Refusal.invalid("a drawn tree cannot be drafted ahead")
    if item.ahead.outcomes > MAX_OUTCOMES:
        raise Refusal.invalid(f"outcomes is at most {MAX_OUTCOMES}")
    return Ahead(_read_tree(item.ahead.tree), item.ahead.outcomes)


def _read_tree(message: common_pb2.TokenTree) -> TokenTree:
    try:
        return TokenTree.from_proto(message)
    except ValueError as error:
        raise Refusal.invalid(error) from error
