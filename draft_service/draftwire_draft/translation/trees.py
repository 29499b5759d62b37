"""Grows trees in the draft's own tokens, steered by what is known of the target's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftwire_draft.interface import DraftJob
from draftwire_draft.translation.translator import Translator
from draftwire_draft.trees.adaptive import AdaptiveBestFirst, Due, Shares
from draftwire_draft.trees.probs import CHILDREN
from draftwire_engine.batch import Sampling


@dataclass(frozen=True)
class TranslatingBestFirst(AdaptiveBestFirst):
    translator: Translator

    def children(self, logits: Tensor, sampling: Sampling, due: Sequence[Due]) -> list[Shares]:
        if any(job.update.sampling.temperature for job, _ in due):
            children = self._with_targets_noise(logits, sampling, due)
        else:
            children = super().children(logits, sampling, due)
        for row, (job, path) in enumerate(due):
            if not path and job.healed_token is not None:
                children[row] = self._heal(logits[row], job.healed_token, job)
            else:
                children[row] = self._writable(children[row], job, path)
        return children

    def _writable(self, shares: Shares, job: DraftJob, path: tuple[int, ...]) -> Shares:
        """Gives the probability of children that the target would not write to the others.

        A target that has one token for a full stop and a line end, and wrote only the full stop,
        will not write a line end next. The end of the answer is left to the bonus token.
        """
        lost = {token for token in shares if self._branch(job, (*path, token)) is None}
        rest = 1 - sum(shares[token] for token in lost)
        return {token: share / rest for token, share in shares.items() if token not in lost}

    def _with_targets_noise(
        self, logits: Tensor, sampling: Sampling, due: Sequence[Due]
    ) -> list[Shares]:
        """The noise is keyed by the target's positions and ids, so the logits move to those."""
        positions = [job.target_length + len(self._branch(job, path) or ()) for job, path in due]
        sampling = replace(sampling, positions=torch.tensor(positions))
        draft_ids = self.translator.by_target_id
        moved = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).index_select(1, draft_ids)
        children = super().children(moved, sampling, due)
        return [dict(zip(draft_ids[list(c)].tolist(), c.values(), strict=True)) for c in children]

    def _heal(self, logits: Tensor, token: int, job: DraftJob) -> Shares:
        """Token healing: the target may have stopped within what is one token to the draft."""
        completions = self.translator.completions(token)
        best = completions[logits[completions].topk(min(CHILDREN, len(completions))).indices]
        longer = [each for each in best.tolist() if self._branch(job, (each,))]
        shares = logits[[token, *longer]].softmax(0).nan_to_num(0).tolist()
        return dict(zip([token, *longer], shares, strict=True))

    def _branch(self, job: DraftJob, path: Sequence[int]) -> list[int] | None:
        return self.translator.branch(path, job.healed_token, job.target_root) if path else []
