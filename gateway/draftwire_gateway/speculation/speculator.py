"""The propose stage: gets a round its draft trees, and tells the policy what came of them."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from draftwire.tree import NO_TREE
from draftwire.v1 import draft_pb2
from draftwire_gateway.batch import Batch, Proposal, ScheduledSequence, Step, defer
from draftwire_gateway.context import Context
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability.fallbacks import FallbackLog
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.draft_prefill import DraftPrefill
from draftwire_gateway.speculation.policy import policy_for
from draftwire_gateway.speculation.policy.fixed import Budget, Load, Outcome
from draftwire_gateway.workers.draft_client import DraftClient
from draftwire_gateway.workers.target_client import TargetClient

# After any other fallback the target may take several plain steps.
_FOR_ONE_STEP = {Fallback.TIMING_PLAIN_STEP, Fallback.DRAFT_BEHIND, Fallback.DRAFT_NO_ROOM}


class PlainDecoding:
    """The propose stage of a gateway without a drafter."""

    @property
    def max_prefill_rows(self) -> int:
        return sys.maxsize

    async def propose(
        self, batch: Batch, has_tree: Callable[[int], bool], trace: RoundTrace
    ) -> list[Proposal]:
        """One for each of the batch's sequences."""
        return list(map(Proposal, batch.sequences))

    def note_step(self, step: Step) -> None:
        """Takes each of the round's steps."""

    async def end_round(self) -> None:
        """Waits for what `propose` began beside the target's pass."""

    def release(self, sequence_ids: Iterable[int]) -> None:
        """For sequences that have finished or been preempted."""


class Speculator(PlainDecoding):
    def __init__(self, context: Context, target: TargetClient, drafter: DraftClient) -> None:
        options = context.options
        self._target, self._drafter, self._metrics = target, drafter, context.metrics
        self._may_overlap = options.overlap
        self._new_policy = partial(policy_for, target.info, options.num_speculative_tokens)
        self._policy, self._drafter_info = self._new_policy(), drafter.info
        self._prefill = DraftPrefill(context, target, drafter)
        self._fallback_log = FallbackLog()
        # Of the round under way.
        self._load, self._budget = Load(0), Budget(0)
        self._prefill_task: asyncio.Task[None] | None = None
        self._draft_seconds, self._clock = 0.0, time.perf_counter()

    @property
    def max_prefill_rows(self) -> int:
        """Their hidden states share one response with those of the accepted nodes."""
        return self._drafter.hidden_states.rows_in_a_message * 3 // 4

    async def propose(
        self, batch: Batch, has_tree: Callable[[int], bool], trace: RoundTrace
    ) -> list[Proposal]:
        drafter, sequences = self._drafter, batch.sequences
        if drafter.info is not self._drafter_info:
            self._policy, self._drafter_info = self._new_policy(), drafter.info
        self._policy.note_idle(self._lap())
        if (states := drafter.hidden_states).is_full:
            await self._prefill_if_drafts_pay(sequences, len(sequences))
            states.trim()

        self._load = self._load_of(batch)
        self._budget = self._next_budget() if any(s.is_decode for s in sequences) else Budget(0)
        proposals = list(map(self._plan, sequences))
        if wanted := [
            p for p in proposals if p.node_budget and not has_tree(p.sequence.sequence_id)
        ]:
            drafted = await self._draft(wanted, trace)
            proposals = [drafted.get(each.sequence.sequence_id, each) for each in proposals]
        if prefills := [each for each in sequences if _precedes_drafting(each)]:
            self._prefill_task = asyncio.create_task(
                self._prefill_drafter(prefills, len(sequences))
            )
        self._lap()
        return proposals

    def note_step(self, step: Step) -> None:
        if not (step.results and (response := step.rpc.response)):
            return
        drafter, seconds = self._drafter, self._lap()
        if step.number or response.later:  # When it was read says little of how long it took.
            seconds = response.timings.queue_seconds + response.timings.compute_seconds
        trees, nodes, fallbacks = [], 0, []
        for proposal, result in zip(step.proposals, step.results, strict=True):
            if proposal.unpruned is not None and result.token_ids:
                trees.append((proposal.unpruned, result.token_ids[:]))
                nodes += result.verified_nodes
            if proposal.top_logits and result.top_logits:
                drafter.note_top_logits(proposal, result.top_logits)
            if step.number or proposal.sequence.is_decode:
                fallbacks.append(proposal.fallback)
        if step.rpc.hidden_states and drafter.info is self._drafter_info:
            self._keep_hidden_states(step)

        load = self._load._replace(prompt_rows=0 if step.number else _prompt_rows(step))
        rows = len(step.proposals) + load.prompt_rows + nodes
        if response.rows >= rows:  # Otherwise the target refused an item.
            self._policy.note_round(load, Outcome(rows, self._draft_seconds, seconds, trees))
        self._draft_seconds = 0.0
        defer(self._policy.note_trees, trees)
        defer(self._fallback_log.note, fallbacks)
        if response.more and self._next_budget()[:2] != self._budget[:2]:
            self._target.interrupt()

    async def end_round(self) -> None:
        if task := self._prefill_task:
            self._prefill_task = None
            await task

    def release(self, sequence_ids: Iterable[int]) -> None:
        self._drafter.release(sequence_ids)

    def _next_budget(self) -> Budget:
        reason = self._drafter.unavailable
        return Budget(0, reason) if reason else self._policy.budget(self._load)

    def _load_of(self, batch: Batch) -> Load:
        # A prefill's last single row has no tree, but does take a place in the graph.
        steps = sum(each.start + 1 == each.length for each in batch.sequences)
        rows = sum(each.end - each.start for each in batch.sequences) + batch.expected_misses
        return Load(max(steps, 1), rows - steps, self._target.graphs.verify)

    def _plan(self, sequence: ScheduledSequence) -> Proposal:
        """Its budget, or why it has none, before the drafter is asked."""
        most_nodes = sequence.request.max_draft_nodes
        if not most_nodes:
            if sequence.is_decode:
                return Proposal(sequence, fallback=Fallback.REQUEST_OFF)
            return Proposal(sequence, max_steps=1)
        wants_states = bool(self._drafter.hidden_states.row_bytes and self._drafter.replica)
        # The bonus token comes free, so the last token is never drafted.
        useful = min(tokens_left := sequence.tokens_left - 1, most_nodes)
        nodes, fallback = min(self._budget.nodes, useful), self._budget.fallback
        if not (sequence.is_decode and useful):
            nodes, fallback = 0, None
        elif nodes and (refusal := self._drafter.refusal(sequence)):
            nodes, fallback = 0, refusal
        elif nodes == useful:
            fallback = None
        steps = 1 if nodes or not fallback or fallback in _FOR_ONE_STEP else tokens_left
        return Proposal(sequence, NO_TREE, nodes, fallback, steps, wants_states)

    async def _draft(self, wanted: Sequence[Proposal], trace: RoundTrace) -> dict[int, Proposal]:
        policy, drafter, budget = self._policy, self._drafter, self._budget
        refusals = await self._prefill.catch_up([each.sequence for each in wanted], policy)
        ready = [each for each in wanted if each.sequence.sequence_id not in refusals]
        started = time.perf_counter()
        request = draft_pb2.ProposeRequest(
            tokens_per_second=budget.tokens_per_second, least_chance=budget.min_prob
        )
        budgets = [(each.sequence, each.node_budget) for each in ready]
        trees, refused, rpc = await drafter.propose(budgets, request, trace)
        trace.propose_rpc, refusals = rpc, refusals | refused
        defer(self._metrics.count_rpc, "propose", rpc)
        seconds = rpc.response.timings.compute_seconds if rpc and rpc.response else 0.0

        ids = [p.sequence.sequence_id for p in ready if p.sequence.sequence_id not in refusals]
        unpruned = [trees.get(sequence_id, NO_TREE) for sequence_id in ids]
        pruned = iter(policy.prune(self._load, unpruned) if ids else ())
        # On CUDA graphs they would cost each sequence a kernel launch and a copy to the host.
        top_logits = 0 if self._load.graphs else drafter.top_logits
        drafted = {}
        for each in wanted:
            if reason := refusals.get(sequence_id := each.sequence.sequence_id):
                steps = each.sequence.tokens_left - 1 if reason is Fallback.DOES_NOT_PAY else 1
                drafted[sequence_id] = each._replace(
                    node_budget=0, fallback=reason, max_steps=steps
                )
            else:
                whole = trees.get(sequence_id, NO_TREE)
                drafted[sequence_id] = each._replace(
                    tree=next(pruned), unpruned=whole, top_logits=top_logits, draft_seconds=seconds
                )
        self._draft_seconds = time.perf_counter() - started if rpc else 0.0
        return drafted

    async def _prefill_drafter(
        self, prefills: Sequence[ScheduledSequence], batch_size: int
    ) -> None:
        """Runs beside the target's prefill of the same sequences."""
        drafter = self._drafter
        if drafter.unavailable:
            return
        drafter.look_up(each for each in prefills if each.samples and not drafter.refusal(each))
        # Workers that share a processor would only slow each other down.
        ours, theirs = set(self._target.info.processors), drafter.info.processors
        if self._may_overlap and ours and theirs and ours.isdisjoint(theirs):
            await self._prefill_if_drafts_pay(prefills, batch_size)

    async def _prefill_if_drafts_pay(
        self, sequences: Sequence[ScheduledSequence], batch_size: int
    ) -> None:
        drafter = self._drafter
        budget = self._policy.budget(Load(batch_size, 0, self._target.graphs.verify))
        if not drafter.unavailable and (budget.nodes or budget.fallback in _FOR_ONE_STEP):
            wanted = [s for s in sequences if s.request.max_draft_nodes and not drafter.refusal(s)]
            await self._prefill.run_one_chunk(wanted, self._policy)

    def _keep_hidden_states(self, step: Step) -> None:
        states = self._drafter.hidden_states
        states.copy_leftovers()
        for proposal, result, rows in zip(
            step.proposals, step.results, step.rpc.hidden_states, strict=True
        ):
            if rows:
                states.add(proposal.sequence.sequence_id, result.features.start, rows)

    def _lap(self) -> float:
        """Seconds since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before


def _precedes_drafting(sequence: ScheduledSequence) -> bool:
    """Whether it is a prefill whose answer has a token to draft."""
    wants_drafts = sequence.request.max_draft_nodes and sequence.tokens_left > 2
    return bool(wants_drafts) and not sequence.is_decode


def _prompt_rows(step: Step) -> int:
    """Those that the step ran beyond one for each sequence."""
    return sum(
        max(result.outcome.held - step.cache_hits.get(each.sequence_id, each.start) - 1, 0)
        for (each, *_), result in zip(step.proposals, step.results, strict=True)
        if not each.is_decode
    )
