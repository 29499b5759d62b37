"""The propose stage: gets a round its draft trees, and tells the policy what came of them."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from draftwire.tree import NO_TREE, TokenTree
from draftwire.v1 import draft_pb2
from draftwire_gateway.batch import Proposal, ScheduledSequence, SchedulerOutput, StepResult, defer
from draftwire_gateway.context import Context
from draftwire_gateway.fallback import Fallback
from draftwire_gateway.observability.fallbacks import FallbackLog
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.speculation.draft_prefill import DraftPrefill
from draftwire_gateway.speculation.policy import policy_for
from draftwire_gateway.speculation.policy.fixed import Budget, Load, RoundOutcome
from draftwire_gateway.speculation.sources.proposers import Proposers
from draftwire_gateway.speculation.sources.recycling import TOP_LOGITS
from draftwire_gateway.workers.draft_client import DraftClient
from draftwire_gateway.workers.target_client import TargetClient

# After any other fallback the target may take several plain steps.
_FOR_ONE_STEP = {Fallback.TIMING_PLAIN_STEP, Fallback.DRAFT_BEHIND, Fallback.DRAFT_NO_ROOM}


class PlainDecoding:
    """The propose stage of a gateway that does not speculate."""

    @property
    def max_prefill_rows(self) -> int:
        return sys.maxsize

    async def propose(
        self, batch: SchedulerOutput, has_tree: Callable[[int], bool], trace: RoundTrace
    ) -> list[Proposal]:
        """Returns a proposal for each of the batch's sequences."""
        return list(map(Proposal, batch.sequences))

    def note_step(self, step: StepResult) -> None:
        """Takes each of the round's steps."""

    async def end_round(self) -> None:
        """Waits for what `propose` began beside the target's pass."""

    def release(self, sequence_ids: Iterable[int]) -> None:
        """Forgets sequences that have finished or been preempted."""


class Speculator(PlainDecoding):
    def __init__(self, context: Context, target: TargetClient, drafter: DraftClient) -> None:
        options = context.options
        self._target, self._drafter, self._metrics = target, drafter, context.metrics
        self._expects_drafter = bool(options.draft_addresses)
        self._new_policy = partial(policy_for, target.info, options.num_speculative_tokens)
        self._policy, self._drafter_info = self._new_policy(drafter.info), drafter.info
        self._prefill = DraftPrefill(context, target, drafter)
        self._proposers = Proposers(
            context.model.codec.vocabulary, shares_text=target.info.caches_prefixes
        )
        self._fallback_log = FallbackLog()
        # These describe the round under way.
        self._load, self._budget = Load(0), Budget(0)
        self._prefill_task: asyncio.Task[None] | None = None
        self._draft_seconds, self._clock = 0.0, time.perf_counter()

    @property
    def max_prefill_rows(self) -> int:
        """Keeps a pass's hidden states within one message to the drafter, with room for trees."""
        return self._drafter.hidden_states.rows_in_a_message * 3 // 4

    async def propose(
        self, batch: SchedulerOutput, has_tree: Callable[[int], bool], trace: RoundTrace
    ) -> list[Proposal]:
        drafter, sequences = self._drafter, batch.sequences
        if (info := drafter.info) is not self._drafter_info:
            self._policy, self._drafter_info = self._new_policy(info), info
        self._policy.note_idle(self._lap())
        if (states := drafter.hidden_states).is_full:
            if self._drafts_pay(len(sequences)):
                await states.wait_for_transfers()
                await self._prefill_one_chunk(sequences)
            states.trim()

        self._load = self._load_of(batch)
        self._budget = self._next_budget() if any(s.is_decode for s in sequences) else Budget(0)
        proposals = {s.sequence_id: self._plan(s, has_tree(s.sequence_id)) for s in sequences}
        if wanted := [p for key, p in proposals.items() if p.node_budget and not has_tree(key)]:
            drafted = self._prune(await self._ask_drafter(self._search(wanted), trace))
            proposals.update((each.sequence.sequence_id, each) for each in drafted)
        if self._load.has_drafter and (prefills := list(filter(_precedes_drafting, sequences))):
            self._prefill_task = asyncio.create_task(
                self._prefill_drafter(prefills, len(sequences))
            )
        self._lap()
        return list(proposals.values())

    def note_step(self, step: StepResult) -> None:
        if not (step.results and (response := step.rpc.response)):
            return
        seconds = self._lap()
        if step.number or response.later:  # Such a step was not read as soon as it ended.
            seconds = response.timings.queue_seconds + response.timings.compute_seconds
        trees, nodes, other_accepted, fallbacks = [], 0, 0, []
        for proposal, result in zip(step.proposals, step.results, strict=True):
            nodes += result.verified_nodes
            if proposal.drafted is None:
                other_accepted += len(result.path)
            elif result.token_ids:
                trees.append((proposal.drafted, result.token_ids[:]))
            if proposal.top_logits:
                self._proposers.recycle(proposal, result.top_logits)
            if step.number or proposal.sequence.is_decode:
                fallbacks.append(proposal.fallback)
        if step.rpc.hidden_states and self._drafter.info is self._drafter_info:
            self._keep_hidden_states(step)

        load = self._load._replace(prompt_rows=0 if step.number else _prompt_rows(step))
        rows = len(step.proposals) + load.prompt_rows + nodes
        if response.rows >= rows:  # Otherwise the target refused an item.
            outcome = RoundOutcome(rows, self._draft_seconds, seconds, trees, other_accepted)
            self._policy.note_round(load, outcome)
        self._draft_seconds = 0.0
        defer(self._policy.note_trees, trees)
        defer(self._fallback_log.note, fallbacks)
        if response.more and _decisions(self._next_budget()) != _decisions(self._budget):
            self._target.interrupt()

    async def end_round(self) -> None:
        if task := self._prefill_task:
            self._prefill_task = None
            await task

    def release(self, sequence_ids: Iterable[int]) -> None:
        self._drafter.release(sequence_ids)
        self._proposers.release(sequence_ids)

    @property
    def _drafter_fault(self) -> Fallback | None:
        """Why a drafter that should be there cannot be asked."""
        return self._drafter.unavailable if self._expects_drafter else None

    @property
    def _has_drafter(self) -> bool:
        return not (self._drafter.unavailable or self._drafter.info.is_empty)

    def _next_budget(self) -> Budget:
        budget = self._policy.budget(self._load._replace(has_drafter=self._has_drafter))
        return budget._replace(fallback=self._drafter_fault or budget.fallback)

    def _load_of(self, batch: SchedulerOutput) -> Load:
        # A prefill's last single row has no tree, but does take a place in the graph.
        steps = sum(each.start + 1 == each.length for each in batch.sequences)
        rows = sum(each.end - each.start for each in batch.sequences) + batch.expected_misses
        return Load(max(steps, 1), rows - steps, self._target.graphs.verify, self._has_drafter)

    def _plan(self, sequence: ScheduledSequence, has_tree: bool) -> Proposal:
        """Decides the most nodes that its tree may have, or why it has none."""
        budget, most_nodes = self._budget, sequence.request.max_draft_nodes
        if not most_nodes:
            if sequence.is_decode:
                return Proposal(sequence, fallback=Fallback.REQUEST_OFF)
            return Proposal(sequence, max_steps=1)
        wants_states = bool(self._drafter.hidden_states.row_bytes and self._drafter.replica)
        # The bonus token comes free, so the last token is never drafted.
        useful = min(tokens_left := sequence.tokens_left - 1, most_nodes)
        nodes, fallback = min(max(budget.nodes, budget.merged_nodes), useful), budget.fallback
        if has_tree:  # A tree from an earlier round is not pruned with the others.
            nodes = min(nodes, budget.even_nodes)
        if not (sequence.is_decode and useful):
            nodes, fallback = 0, None
        elif budget.nodes >= useful:
            fallback = None
        steps = 1 if nodes or not fallback or fallback in _FOR_ONE_STEP else tokens_left
        return Proposal(sequence, NO_TREE, nodes, fallback, steps, wants_states)

    def _search(self, proposals: list[Proposal]) -> list[Proposal]:
        """Gives each proposal the tree of the sources that need no model."""
        if not self._budget.merged_nodes:
            return proposals
        trees = self._proposers.grow(proposals, self._budget.merged_min_prob)
        self._policy.note_search(self._load, trees, self._proposers.take_seconds())
        return [each._replace(tree=tree) for each, tree in zip(proposals, trees, strict=True)]

    async def _ask_drafter(self, proposals: list[Proposal], trace: RoundTrace) -> list[Proposal]:
        """Merges its tree into each one's. Those that it cannot serve keep the tree they have."""
        policy, drafter, budget = self._policy, self._drafter, self._budget
        wanted = [p for p in proposals if policy.needs_drafter(p.tree, p.sequence.tokens_left)]
        if not (budget.nodes and wanted):
            return proposals
        sequences = {each.sequence.sequence_id: each.sequence for each in wanted}
        refusals = {key: why for key, each in sequences.items() if (why := drafter.refusal(each))}
        servable = [each for key, each in sequences.items() if key not in refusals]
        refusals |= await self._prefill.catch_up(servable, policy)
        started = time.perf_counter()
        request = draft_pb2.ProposeRequest(
            tokens_per_second=budget.tokens_per_second, min_prob=budget.min_prob
        )
        budgets = [
            (each.sequence, min(each.node_budget, budget.nodes))
            for each in wanted
            if each.sequence.sequence_id not in refusals
        ]
        trees, refused, rpc = await drafter.propose(budgets, request, trace)
        trace.propose_rpc, refusals = rpc, refusals | refused
        defer(self._metrics.count_rpc, "propose", rpc)
        seconds = rpc.response.timings.compute_seconds if rpc and rpc.response else 0.0

        def answered(each: Proposal) -> Proposal:
            if (key := each.sequence.sequence_id) not in sequences:
                return each
            if reason := refusals.get(key):
                is_lasting = not (budget.merged_nodes or reason in _FOR_ONE_STEP)
                steps = each.sequence.tokens_left - 1 if is_lasting else 1
                return each._replace(fallback=reason, max_steps=steps)
            drafted = trees.get(key, NO_TREE)
            tree = self._merge(each, policy.calibrated(drafted))
            return each._replace(tree=tree, drafted=drafted, draft_seconds=seconds)

        proposals = list(map(answered, proposals))
        self._draft_seconds = time.perf_counter() - started if rpc else 0.0
        return proposals

    def _merge(self, proposal: Proposal, drafted: TokenTree) -> TokenTree:
        # Rejection sampling needs a node's children as they were drawn, and a simulation its chain.
        if not self._budget.merged_nodes or drafted.draws or self._target.info.simulated_acceptance:
            return drafted
        proposer = self._proposers[proposal.sequence]
        return proposer.grow(proposal.node_budget, self._budget.merged_min_prob, drafted)

    def _prune(self, proposals: list[Proposal]) -> list[Proposal]:
        budget = self._budget
        trees, drafted = [each.tree for each in proposals], [each.drafted for each in proposals]
        pruned = self._policy.prune(self._load, trees, drafted)
        # On CUDA graphs, top logits would cost each sequence a launch and a copy to the host.
        recycles = budget.merged_nodes and not (budget.nodes or self._load.graphs)
        top_logits = min(TOP_LOGITS, self._target.info.vocab_size) if recycles else 0
        return [
            each._replace(
                tree=tree,
                top_logits=top_logits,
                predicted=self._proposers[each.sequence].predicted(tree)
                if budget.merged_nodes
                else (),
            )
            for each, tree in zip(proposals, pruned, strict=True)
        ]

    async def _prefill_drafter(
        self, prefills: Sequence[ScheduledSequence], batch_size: int
    ) -> None:
        """Runs beside the target's prefill of the same sequences."""
        drafter = self._drafter
        if drafter.unavailable:
            return
        if ending := [each for each in prefills if each.samples and not drafter.refusal(each)]:
            drafter.look_up(ending, self._prefill.prompt_tokens(ending, self._policy))
        if self._prefill.overlaps and self._drafts_pay(batch_size):
            await self._prefill_one_chunk(prefills)

    def _drafts_pay(self, batch_size: int) -> bool:
        budget = self._policy.budget(Load(batch_size, 0, self._target.graphs.verify))
        is_wanted = budget.nodes > 0 or budget.fallback in _FOR_ONE_STEP
        return is_wanted and not self._drafter.unavailable

    async def _prefill_one_chunk(self, sequences: Sequence[ScheduledSequence]) -> None:
        refusal = self._drafter.refusal
        wanted = [each for each in sequences if each.request.max_draft_nodes and not refusal(each)]
        await self._prefill.run_one_chunk(wanted, self._policy)

    def _keep_hidden_states(self, step: StepResult) -> None:
        states = self._drafter.hidden_states
        states.copy_leftovers()
        for proposal, result, rows in zip(
            step.proposals, step.results, step.rpc.hidden_states, strict=True
        ):
            sequence_id = proposal.sequence.sequence_id
            if rows:
                states.add(sequence_id, result.aux_hidden_states.start, rows)
            elif (transfer := result.aux_transfer).ticket:
                pieces = self._target.read_transfer(transfer.ticket)
                states.receive(sequence_id, transfer.end - transfer.start, pieces)

    def _lap(self) -> float:
        """Seconds since the last call."""
        before, self._clock = self._clock, time.perf_counter()
        return self._clock - before


def _decisions(budget: Budget) -> tuple[object, ...]:
    """The parts of a budget whose change interrupts the target's run of plain steps."""
    return budget.nodes, budget.fallback, budget.merged_nodes


def _precedes_drafting(sequence: ScheduledSequence) -> bool:
    """Whether it is a prefill whose answer has a token to draft."""
    wants_drafts = sequence.request.max_draft_nodes and sequence.tokens_left > 2
    return bool(wants_drafts) and not sequence.is_decode


def _prompt_rows(step: StepResult) -> int:
    """Counts the rows that the step ran beyond one for each sequence."""
    sequences = (proposal.sequence for proposal in step.proposals)
    hit = step.cache_hits.get
    return sum(
        max(result.outcome.num_computed_tokens - hit(each.sequence_id, each.start) - 1, 0)
        for each, result in zip(sequences, step.results, strict=True)
        if not each.is_decode
    )
