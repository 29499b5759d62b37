"""Gives a round its masks, for grammars and thinking budgets.

A grammar's are computed in threads, so that a slow one delays only its sequence.
"""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from draftwire_gateway.batch import Proposal
from draftwire_gateway.errors import InvalidRequest, RequestError
from draftwire_gateway.served_model import ServedModel
from draftwire_gateway.structured.constraint import Constraint, MaskedTree
from draftwire_gateway.structured.thinking_budget import ThinkingBudget

# A round waits for masks this long, or for this share of a pass, and then goes on without them.
_WAIT_SECONDS, _WAIT_SHARE = 0.002, 0.1


class Masker:
    def __init__(
        self,
        model: ServedModel,
        max_sequences: int,
        on_ready: Callable[[], None],
        on_error: Callable[[int, RequestError], None],
    ) -> None:
        # A thread for each sequence, so that none queues behind another's grammar.
        self._threads = ThreadPoolExecutor(max_sequences, thread_name_prefix="mask")
        self._model, self._on_ready, self._on_error = model, on_ready, on_error
        self._constraints: dict[int, Constraint] = {}
        self._budgets: dict[int, ThinkingBudget] = {}
        self._jobs: dict[int, asyncio.Future[MaskedTree]] = {}

    def busy(self) -> set[int]:
        """The sequences that cannot run until their masks are ready."""
        return {sequence_id for sequence_id, job in self._jobs.items() if not job.done()}

    def has_tree(self, sequence_id: int) -> bool:
        """One whose masks were late keeps the tree that they are for."""
        return sequence_id in self._jobs

    async def mask(self, proposals: list[Proposal], pass_seconds: float) -> list[Proposal]:
        """Returns those that can run now, with their masks and without forbidden nodes."""
        if jobs := [self._job(each) for each in proposals if _is_constrained(each)]:
            await asyncio.wait(jobs, timeout=max(_WAIT_SECONDS, _WAIT_SHARE * pass_seconds))
        masked = (self._take(each) if _is_constrained(each) else each for each in proposals)
        return [self._within_budget(each) for each in masked if each]

    def release(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self._constraints.pop(sequence_id, None)
            self._budgets.pop(sequence_id, None)
            self._jobs.pop(sequence_id, None)

    def _within_budget(self, proposal: Proposal) -> Proposal:
        sequence = proposal.sequence
        if sequence.request.thinking_token_budget is None or not sequence.samples:
            return proposal
        if sequence.sequence_id not in self._budgets:
            self._budgets[sequence.sequence_id] = ThinkingBudget(sequence.request, self._model)
        return self._budgets[sequence.sequence_id].apply(proposal)

    def _job(self, proposal: Proposal) -> asyncio.Future[MaskedTree]:
        sequence = proposal.sequence
        sequence_id, request, tokens = sequence.sequence_id, sequence.request, sequence.tokens
        if sequence_id not in self._jobs:
            assert request.grammar
            constraint = self._constraints.setdefault(
                sequence_id, Constraint(request.grammar, self._model)
            )
            new_tokens = tokens[len(request.prompt) + constraint.length :]
            self._jobs[sequence_id] = job = asyncio.get_running_loop().run_in_executor(
                self._threads, constraint.mask, new_tokens, proposal.tree, proposal.predicted
            )
            job.add_done_callback(self._note_ready)
        return self._jobs[sequence_id]

    def _note_ready(self, job: asyncio.Future[MaskedTree]) -> None:
        job.exception()  # Marks it as seen, in case its sequence has gone.
        self._on_ready()

    def _take(self, proposal: Proposal) -> Proposal | None:
        sequence_id = proposal.sequence.sequence_id
        if not self._jobs[sequence_id].done():
            return None
        if error := (job := self._jobs.pop(sequence_id)).exception():
            self._on_error(
                sequence_id, InvalidRequest(str(error), cause="a grammar has no next token")
            )
            return None
        tree, masks, predicted = job.result()
        tree = tree.prefix(proposal.node_budget)
        return proposal._replace(
            tree=tree,
            masks=masks[: 1 + len(tree)],
            predicted=tuple(node for node in predicted if node <= len(tree)),
            max_steps=1,
        )


def _is_constrained(proposal: Proposal) -> bool:
    return proposal.sequence.request.grammar is not None and proposal.sequence.samples
