"""Bans, bias and penalties, for the rows of several sequences' trees at once.

Every step is elementwise or adds whole numbers, so the result is batch-invariant.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from draftwire.sampling import LogitsAdjustment
from draftwire.tree import MAX_DRAFT_NODES
from draftwire_engine.batch import Batch, Segment


class LogitsProcessor:
    """It serves one round of one batch, and does nothing if no sequence has such options."""

    def __init__(
        self,
        segments: Sequence[Segment],
        histories: Sequence[Sequence[int]],
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """Each sequence's history is its committed tokens, the root included."""
        adjustments = [segment.sampling.adjustment for segment in segments]
        self._is_active = any(adjustments)
        if not self._is_active:
            return
        self._vocab_size, self._device = vocab_size, device
        self._node_tokens = torch.zeros(len(segments), 1 + MAX_DRAFT_NODES, device=device).long()
        each = [adjustment or LogitsAdjustment() for adjustment in adjustments]
        pairs = list(zip(each, histories, strict=True))
        self._in_prompt = self._table([history[: a.prompt_length] for a, history in pairs]) > 0
        self._counts = self._table([history[a.prompt_length :] for a, history in pairs])
        self._banned = self._table([a.banned_token_ids for a in each]) > 0
        biases = [{**a.logit_bias, **dict.fromkeys(a.suppressed_token_ids, -np.inf)} for a in each]
        self._biases = self._bias_table(biases)
        if any(allowed := [a.allowed_token_ids for a in each]):
            has_list = torch.tensor([[bool(token_ids)] for token_ids in allowed], device=device)
            self._biases.masked_fill_(has_list & (self._table(allowed) == 0), -torch.inf)
        self._pairs = pairs
        self._reads_context = any(a.reads_context_at(len(history)) for a, history in pairs)
        self._banned_until = torch.tensor([[a.banned_until] for a in each], device=device)
        self._penalties = torch.tensor(
            [[a.repetition_penalty, a.frequency_penalty, a.presence_penalty] for a in each],
            dtype=torch.float32,
            device=device,
        )

    def apply(self, logits: Tensor, batch: Batch) -> Tensor:
        """`logits` is [outputs, vocab], for an unpadded batch with a segment for each sequence.

        A node's penalties count the node and its ancestors as generated. So each ancestor must be
        an output of this batch, or of one in an earlier call.
        """
        if not self._is_active:
            return logits
        owners = torch.repeat_interleave(batch.output_counts, output_size=len(logits))
        nodes = torch.arange(1 + MAX_DRAFT_NODES, device=self._device)
        on_path = batch.ancestors[batch.output_rows, None] >> nodes & 1
        own_nodes = (on_path * nodes).amax(1)  # A row's own node is its mask's highest bit.
        self._node_tokens[owners, own_nodes] = batch.token_ids[batch.output_rows]
        # The root is left out, since the history has it.
        node_tokens = self._node_tokens[owners, 1:]
        counts = self._counts[owners].scatter_add_(1, node_tokens, on_path[:, 1:].float())
        generated = counts > 0
        repetition, frequency, presence = self._penalties[owners].chunk(3, dim=1)

        logits = logits + self._biases[owners]
        if self._reads_context:
            logits += self._context_biases(owners, torch.where(on_path[:, 1:] > 0, node_tokens, -1))
        penalized = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(self._in_prompt[owners] | generated, penalized, logits)
        logits = logits - frequency * counts - presence * generated
        is_early = batch.sampling.positions[:, None] < self._banned_until[owners]
        return logits.masked_fill_(self._banned[owners] & is_early, -torch.inf)

    def _context_biases(self, owners: Tensor, paths: Tensor) -> Tensor:
        """[outputs, vocab]. `paths` has each row's draft tokens by node, and -1 off its path."""
        biases = []
        for owner, path in zip(owners.tolist(), paths.cpu().numpy(), strict=True):
            adjustment, history = self._pairs[owner]
            context = np.concatenate([np.asarray(history, np.int64), path[path >= 0]])
            biases.append(_biases_after(context, adjustment))
        return self._bias_table(biases)

    def _bias_table(self, biases: Sequence[dict[int, float]]) -> Tensor:
        return self._table(list(map(list, biases)), [b for each in biases for b in each.values()])

    def _table(self, token_lists: Sequence[ArrayLike], values: ArrayLike | None = None) -> Tensor:
        """Sums each token's values, or counts the token. Returns [sequences, vocab]."""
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


def _biases_after(context: NDArray[np.int64], adjustment: LogitsAdjustment) -> dict[int, float]:
    biases = defaultdict[int, float](float)
    longest = max((len(each.token_ids) for each in adjustment.sequence_biases), default=1)
    tail = tuple(context[-longest:].tolist())
    for token_ids, bias in adjustment.sequence_biases:
        if tail[max(len(tail) + 1 - len(token_ids), 0) :] == token_ids[:-1]:
            biases[token_ids[-1]] += bias
    banned: list[int] = []
    if len(context) == adjustment.prompt_length:
        banned += adjustment.first_suppressed_token_ids
    if 0 < (size := adjustment.no_repeat_ngram_size) <= len(context):
        ngrams = sliding_window_view(context, size)
        banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
    return biases | dict.fromkeys(banned, -np.inf)


NO_PROCESSING = LogitsProcessor((), (), 0, torch.device("cpu"))
