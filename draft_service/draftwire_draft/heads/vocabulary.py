"""A head's embedding and output matrix: its own where it has them, and otherwise the target's."""

import torch
from torch import Tensor

from draftwire.errors import StartupError
from draftwire_draft.heads.interface import HeadKind
from draftwire_draft.heads.layouts import settings_of
from draftwire_engine.layers.linear import load_linear
from draftwire_engine.layers.loader import Loader


class Vocabulary:
    def __init__(self, kind: HeadKind, own: Loader, targets: Loader) -> None:
        target, hidden, self._whole = kind.target, kind.config.hidden_size, kind.config.vocab_size
        self.size = int(settings_of(kind.fields).get("draft_vocab_size", self._whole))
        is_reduced, can_borrow = self.size != self._whole, hidden == target.config.hidden_size
        borrowed = None
        if own.weights.has("embed_tokens.weight") or not can_borrow:
            self._embedding = load_linear(own, "embed_tokens", hidden, self._whole)
        else:
            self._embedding = borrowed = target.load_embedding(targets)
        if own.weights.has("lm_head.weight") or is_reduced or not can_borrow:
            self.score = load_linear(own, "lm_head", hidden, self.size)
        else:
            self.score = target.load_output(targets, borrowed)
        self._token_ids = None
        if is_reduced or own.weights.has("d2t"):
            offsets = own.integers("d2t", self.size)
            token_ids = offsets + torch.arange(self.size, device=offsets.device)
            self._token_ids = check_token_ids("d2t", token_ids, self._whole)

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._embedding.rows(token_ids)

    def widen(self, scores: Tensor) -> Tensor:
        """Maps scores to the target's token ids, since the sampling noise is keyed by those."""
        if self._token_ids is None:
            return scores
        logits = scores.new_full((len(scores), self._whole), -torch.inf)
        return logits.index_copy_(1, self._token_ids, scores)


def check_token_ids(name: str, token_ids: Tensor, vocab_size: int) -> Tensor:
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise StartupError(
            f"the head's {name} leads to tokens outside the vocabulary of {vocab_size}"
        )
    return token_ids
