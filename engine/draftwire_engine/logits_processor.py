"""Bans, bias and penalties, for the rows of several sequences' trees at once.

Every step is elementwise or adds whole numbers, so a row's result is the same bits in any batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from draftwire.sampling import Adjustment
from draftwire_engine.batch import Batch, Segment


class LogitsProcessor:
    def __init__(
        self,
        adjustments: Sequence[Adjustment | None],
        histories: Sequence[Sequence[int]],
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """Each sequence's history is its committed tokens, the root included."""
        self._vocab_size, self._device = vocab_size, device
        each = [adjustment or Adjustment() for adjustment in adjustments]
        pairs = list(zip(each, histories, strict=True))
        self._in_prompt = self._table([history[: a.prompt_length] for a, history in pairs]) > 0
        self._counts = self._table([history[a.prompt_length :] for a, history in pairs])
        self._banned = self._table([a.banned_token_ids for a in each]) > 0
        biases = [bias for a in each for bias in a.logit_bias.values()]
        self._biases = self._table([list(a.logit_bias) for a in each], biases)
        self._banned_until = torch.tensor([[a.banned_until] for a in each], device=device)
        self._penalties = torch.tensor(
            [[a.repetition_penalty, a.frequency_penalty, a.presence_penalty] for a in each],
            dtype=torch.float32,
            device=device,
        )

    def apply(
        self,
        logits: Tensor,  # [rows, vocab]
        owners: Tensor,  # [rows]: the sequence.
        positions: Tensor,  # [rows]: of the token to be picked.
        ancestors: Tensor,  # [rows]: as in Batch.
        node_tokens: Tensor,  # [sequences, draft nodes]
    ) -> Tensor:
        """A node's penalties count the node itself and its ancestors as generated."""
        nodes = torch.arange(1, node_tokens.shape[1] + 1, device=self._device)
        on_path = (ancestors[:, None] >> nodes & 1).float()
        counts = self._counts[owners].scatter_add_(1, node_tokens[owners], on_path)
        generated = counts > 0
        repetition, frequency, presence = self._penalties[owners].chunk(3, dim=1)

        logits = logits + self._biases[owners]
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(self._in_prompt[owners] | generated, penalized, logits)
        logits = logits - frequency * counts - presence * generated
        is_early = positions[:, None] < self._banned_until[owners]
        return logits.masked_fill_(self._banned[owners] & is_early, -torch.inf)

    def apply_to_segments(
        self, logits: Tensor, batch: Batch, segments: Sequence[Segment]
    ) -> Tensor:
        """For a batch of these segments, one for each sequence, less any that have no rows."""
        owners = [index for index, each in enumerate(segments) for _ in range(each.outputs)]
        nodes = [each.tree.token_ids if each.tree else () for each in segments]
        most = max(map(len, nodes))
        padded = [[*token_ids, *[0] * (most - len(token_ids))] for token_ids in nodes]
        return self.apply(
            logits,
            torch.tensor(owners, device=self._device),
            batch.sampling.positions,
            batch.ancestors[batch.output_rows],
            torch.tensor(padded, dtype=torch.int64, device=self._device),
        )

    def _table(self, token_lists: Sequence[ArrayLike], values: ArrayLike | None = None) -> Tensor:
        """[sequences, vocab]: the sum of each token's values, or its count."""
        # A spare column takes the tokens that a draft model's narrower vocabulary lacks.
        width = self._vocab_size + 1
        places = np.concatenate(
            [
                np.minimum(np.asarray(token_ids, np.int64), self._vocab_size) + index * width
                for index, token_ids in enumerate(token_lists)
            ]
        )
        amounts = np.ones(len(places), np.float32) if values is None else np.float32(values)  # type: ignore[arg-type]
        table = torch.zeros(len(token_lists) * width, device=self._device)
        table.index_add_(0, *(torch.as_tensor(each).to(self._device) for each in (places, amounts)))
        return table.view(-1, width)[:, :-1]
