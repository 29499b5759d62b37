"""Gets a round its trees: before its verify, or with overlap during the one before."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from draftwire.tracing import Tracing
from draftwire.tree import TokenTree
from draftwire.v1 import target_pb2
from draftwire_gateway.catching_up import CatchingUp
from draftwire_gateway.draft_link import DraftLink, Foreseen
from draftwire_gateway.fallback import Fallback, FallbackLog
from draftwire_gateway.generation import Generation
from draftwire_gateway.metrics import Metrics
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.policy import policy_for
from draftwire_gateway.policy.interface import Budget, Load
from draftwire_gateway.policy.overlap import Overlap
from draftwire_gateway.policy.rest import Rest
from draftwire_gateway.scheduler import Turn, fall_back
from draftwire_gateway.spans import RoundTrace
from draftwire_gateway.stream import Hop
from draftwire_gateway.target_link import TargetLink


class _Ready(NamedTuple):
    """A request's draft for a round that has not begun."""

    length: int
    tree: TokenTree
    fallback: Fallback | None = None


class Drafting:
    """A round calls `before_verify`, then `beside_verify` if it `overlaps`, then `after_verify`."""

    def __init__(
        self,
        options: GatewayOptions,
        target: TargetLink,
        link: DraftLink,
        tracing: Tracing,
        metrics: Metrics,
    ) -> None:
        self._policy = policy_for(target.limits, options.num_speculative_tokens)
        self._timings = self._policy.timings
        self._overlap = Overlap(self._timings)
        self._rest = Rest()
        self._collecting = link.features
        self._may_overlap = options.overlap
        self._limits, self._target, self._link = target.limits, target, link
        self._tracing, self._metrics = tracing, metrics
        self._catching_up = CatchingUp(target, link, self._timings, tracing, metrics)
        self._fallback_log = FallbackLog()
        self._known_drafter: object = None
        self._ready: dict[int, _Ready] = {}  # Oldest first.
        self._budget = Budget(0)
        self._sitting_out: list[Turn] = []
        self._foreseen: dict[int, Foreseen] = {}

    @property
    def overlaps(self) -> bool:
        """Workers that share a processor would only slow each other down."""
        ours, theirs = self._target.processors, self._link.info.processors
        is_apart = ours and theirs and ours.isdisjoint(theirs)
        return bool(self._may_overlap and is_apart and self._link.is_available)

    @property
    def most_rows(self) -> int:
        """For a round's prompts, whose features share the target's answer with accepted nodes'."""
        return self._link.features.rows_in_a_message * 3 // 4

    def release(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            self._ready.pop(generation.sequence_id, None)
        self._link.release(generations)

    async def before_verify(self, turns: list[Turn], trace: RoundTrace) -> list[Turn]:
        """Returns the turns to verify, each with its tree or its fallback."""
        if self._link.info is not self._known_drafter:
            self._known_drafter = self._link.info
            self._timings.meet_drafter(self._link.info.step_seconds)
        self._sitting_out, self._foreseen = [], {}
        if self._link.features.are_wanted:
            await self._collect_features(turns)
        decoding = [turn for turn in turns if turn.is_decoding]
        if decoding and not self._rest.goes_on(len(decoding)):
            return await self._add_trees(turns, trace)
        self._give(self._budget, decoding)
        return turns

    async def beside_verify(self, turns: Sequence[Turn]) -> None:
        """Keeps the drafter busy while the target runs these turns."""
        trace = RoundTrace(self._tracing)
        if waiting := [turn for turn in self._sitting_out if not self._is_ready(turn)]:
            self._give(self._budget, waiting)
            price = self._budget.tokens_per_second * self._timings.exposure
            await self._draft([turn for turn in waiting if turn.node_budget], price, trace)
            for turn in waiting:
                self._ready.pop(turn.generation.sequence_id, None)
                self._ready[turn.generation.sequence_id] = _Ready(
                    turn.end, turn.tree, turn.fallback
                )
            trace.record_apart(waiting)
        elif prompts := [turn for turn in turns if turn.precedes_drafting]:
            await self._read_if_drafts_pay(prompts, len(turns))
        elif trees := [turn for turn in turns if turn.node_budget]:
            await self._draft_ahead(trees, sum(t.end - t.start + len(t.tree) for t in turns), trace)

    def after_verify(self, turns: Sequence[Turn], hop: Hop[target_pb2.VerifyResponse]) -> None:
        """The target's tokens are committed by now."""
        assert hop.response
        if hop.response.rows:
            self._timings.note_verify(hop.response.rows, hop.seconds)
        hits = 0
        for turn, result in zip(turns, hop.response.results, strict=True):
            if turn.proposed:
                self._policy.note_outcome(turn.proposed, result.token_ids)
            if result.top_logits:
                self._link.pass_on(turn, result.top_logits)
            sequence_id = turn.generation.sequence_id
            if turn.wants_features:
                self._collecting.add(sequence_id, result.features)
            if read_tree := self._foreseen.get(sequence_id, {}).get(tuple(result.token_ids)):
                with suppress(ValueError):
                    self._ready[sequence_id] = _Ready(turn.end + len(result.token_ids), read_tree())
                    hits += 1
        if requests := len(self._foreseen):
            late_seconds = (time.time_ns() - hop.ended_ns) / 1e9
            self._overlap.note_ahead(requests, late_seconds, hit=hits == requests)
            self._metrics.count_ahead(hits, requests - hits)

    async def _add_trees(self, turns: list[Turn], trace: RoundTrace) -> list[Turn]:
        budget = self._policy.budget(load := self._load(turns))
        if budget.nodes and self.overlaps and self._overlap.halves_pay(load.requests, budget.nodes):
            turns = self._halve(turns)
            budget = self._policy.budget(load := self._load(turns))
        decoding = [turn for turn in turns if turn.is_decoding]
        self._give(budget, decoding)
        if budget.fallback is Fallback.DOES_NOT_PAY or not self._any_catches_up(budget, decoding):
            self._refuse(decoding, budget)
            budget = self._probe(load, decoding) or budget
        self._budget = budget
        if budget.fallback is Fallback.DOES_NOT_PAY:
            self._rest.begin(len(decoding), self._target.pass_seconds)

        # One whose masks were late has its tree already.
        drafted = [turn for turn in decoding if turn.node_budget and not turn.generation.masking]
        started = time.perf_counter()
        unready = [turn for turn in drafted if not self._take_ready(turn)]
        await self._draft(unready, budget.tokens_per_second, trace)
        if drafted := [turn for turn in drafted if turn.node_budget]:
            waited = time.perf_counter() - started
            self._timings.note_wait(len(drafted), waited if self.overlaps else None)
            trees = self._policy.prune(load, budget, [turn.tree for turn in drafted])
            for turn, tree in zip(drafted, trees, strict=True):
                turn.proposed, turn.tree = turn.tree, tree
                # On graphs they would cost each request a kernel launch and a copy to the host.
                turn.top_logits = 0 if load.graphs else self._link.wanted_top_logits
        self._fallback_log.note(turn.fallback for turn in turns)
        return turns

    def _load(self, turns: Sequence[Turn]) -> Load:
        # A prompt's last single row has no tree, but does take a place in the graph.
        steps = sum(turn.is_single_step for turn in turns)
        prompt_rows = sum(turn.end - turn.start for turn in turns) - steps
        return Load(steps, prompt_rows, self._target.graphs.verify)

    def _halve(self, turns: list[Turn]) -> list[Turn]:
        """Those whose trees have waited longest go first."""
        order = {sequence_id: place for place, sequence_id in enumerate(self._ready)}
        wanting = [turn for turn in turns if turn.is_decoding and turn.useful_nodes]
        ready = [turn for turn in wanting if self._is_ready(turn)]
        ready.sort(key=lambda turn: order[turn.generation.sequence_id])
        going = set((ready or wanting)[: -(-len(wanting) // 2)])
        self._sitting_out = [turn for turn in wanting if turn not in going]
        sitting_out = set(self._sitting_out)
        return [turn for turn in turns if turn not in sitting_out]

    def _give(self, budget: Budget, turns: Sequence[Turn]) -> None:
        for turn in turns:
            useful = turn.useful_nodes
            nodes = budget.nodes and (
                budget.nodes if self._link.draws_for(turn) else budget.candidates
            )
            turn.node_budget = min(nodes, useful)
            turn.fallback = budget.fallback if budget.nodes < useful else None
            if not turn.generation.request.max_draft_nodes:
                turn.fallback = Fallback.REQUEST_OFF

    async def _collect_features(self, turns: Sequence[Turn]) -> None:
        self._collecting = self._link.features  # Another drafter may connect during the verify.
        wanting = [turn for turn in turns if turn.generation.request.max_draft_nodes]
        for turn in wanting:
            turn.wants_features = self._link.replica is not None
        if self._link.features.is_full:
            await self._read_if_drafts_pay(wanting, len(turns))
            self._link.features.trim()

    async def _read_if_drafts_pay(self, turns: Sequence[Turn], requests: int) -> None:
        if self._policy.budget(Load(requests, 0, self._target.graphs.verify)).nodes:
            await self._catching_up.recall(turns := await self._link.place(turns))
            await self._catching_up.read(turns)

    def _catches_up(self, budget: Budget, turn: Turn) -> bool:
        return self._policy.catches_up(
            budget, self._catching_up.seconds(turn), turn.generation.tokens_left
        )

    def _any_catches_up(self, budget: Budget, turns: Sequence[Turn]) -> bool:
        """One that the drafter has not heard of may be in its prefix cache."""
        return any(not self._link.knows(turn) or self._catches_up(budget, turn) for turn in turns)

    def _refuse(self, turns: Sequence[Turn], budget: Budget) -> None:
        turns = [turn for turn in turns if turn.node_budget and not turn.generation.masking]
        self._catching_up.note_refused(turns, budget.seconds_saved_per_token)
        fall_back(turns, Fallback.DOES_NOT_PAY)

    def _probe(self, load: Load, turns: Sequence[Turn]) -> Budget | None:
        """Without a try now and then, the policy could not learn that speculation pays again."""
        seconds = {turn: self._catching_up.seconds(turn) for turn in turns if turn.useful_nodes}
        if seconds and (probe := self._policy.probe(load, sorted(seconds.values()))):
            self._give(probe.budget, sorted(seconds, key=seconds.__getitem__)[: probe.requests])
            return probe.budget
        return None

    def _is_ready(self, turn: Turn) -> bool:
        ready = self._ready.get(turn.generation.sequence_id)
        return ready is not None and ready.length == turn.end

    def _take_ready(self, turn: Turn) -> bool:
        ready = self._ready.pop(turn.generation.sequence_id, None)
        if ready is None or ready.length != turn.end:
            return False
        turn.tree = ready.tree.prefix(turn.node_budget)
        if ready.fallback and not ready.tree:
            fall_back([turn], ready.fallback)
        return True

    async def _draft(self, turns: Sequence[Turn], price: float, trace: RoundTrace) -> None:
        turns = await self._link.place(turns)
        self._refuse([t for t in turns if not self._catches_up(self._budget, t)], self._budget)
        turns = await self._catching_up.prepare([turn for turn in turns if turn.node_budget])
        backlog = min(sum(map(self._catching_up.backlog, turns)), self._limits.max_pass_rows)
        hop = await self._link.propose(turns, price, self._budget.least_chance, trace)
        if hop and hop.response:
            self._timings.note_draft(len(turns), backlog, hop.seconds)
            self._metrics.count_hop("propose", hop)

    async def _draft_ahead(self, turns: Sequence[Turn], rows: int, trace: RoundTrace) -> None:
        # A drawn tree must not depend on which outcome was likely.
        if not self._link.info.drafts_ahead or any(map(self._link.draws_for, turns)):
            return
        if any(map(self._catching_up.backlog, turns)):
            return
        if outcomes := self._overlap.outcomes_to_prepare(len(turns)):
            least_chance, seconds = self._budget.least_chance, self._timings.verify.expected(rows)
            self._foreseen = await self._link.propose_ahead(
                turns, outcomes, least_chance, seconds, trace
            )
            self._metrics.count_hop("propose", trace.propose_hop)
            trace.record_apart(turns)
