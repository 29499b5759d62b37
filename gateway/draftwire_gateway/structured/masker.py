"""Gives a round's constrained requests their masks, without letting a hard one hold it up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from draftwire_gateway.core.scheduler import Turn
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.structured.constraint import Constraint, MaskedTree

Masking = asyncio.Future[MaskedTree]


class Masker:
    def __init__(self, most_requests: int, on_ready: Callable[[], None]) -> None:
        # A thread for each request, so that none queues behind another's grammar.
        self._threads = ThreadPoolExecutor(most_requests, thread_name_prefix="mask")
        self._on_ready = on_ready

    async def mask(self, turns: list[Turn], patience: float) -> list[Turn]:
        """Returns the turns that can run. A late one keeps its tree for a later round."""
        jobs = {
            index: turn.generation.masking or self._start(turn, constraint)
            for index, turn in enumerate(turns)
            if (constraint := turn.generation.constraint) and turn.yields_tokens
        }
        if not jobs:
            return turns
        await asyncio.wait(jobs.values(), timeout=patience)
        return [t for index, t in enumerate(turns) if index not in jobs or _take(t, jobs[index])]

    def _start(self, turn: Turn, constraint: Constraint) -> Masking:
        generation = turn.generation
        emitted = generation.tokens[len(generation.request.prompt) + constraint.length :]
        masking = generation.masking = asyncio.get_running_loop().run_in_executor(
            self._threads, constraint.mask, emitted, turn.tree
        )
        masking.add_done_callback(self._note_ready)
        return masking

    def _note_ready(self, masking: Masking) -> None:
        masking.exception()  # Marks it as seen, in case the request has gone.
        self._on_ready()


def _take(turn: Turn, masking: Masking) -> bool:
    if not masking.done():
        return False
    turn.generation.masking = None
    if error := masking.exception():
        turn.generation.fail(InvalidRequest(str(error)))
        return False
    tree, masks = masking.result()
    turn.tree = tree.prefix(turn.node_budget)
    if turn.tree and turn.proposed is None:  # It was drafted in an earlier round.
        turn.proposed = turn.tree
    turn.masks = masks[: 1 + len(turn.tree)]
    return True
