"""Gets a round its trees, and tells the policy what came of them."""

import time
from collections.abc import Sequence
from functools import partial

from draftwire.tracing import Tracing
from draftwire.v1 import target_pb2
from draftwire_gateway.core.scheduler import Turn
from draftwire_gateway.core.sequence import Generation
from draftwire_gateway.observability.fallbacks import Fallback, FallbackLog
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.spans import RoundTrace
from draftwire_gateway.options import GatewayOptions
from draftwire_gateway.speculation.draft_prefill import DraftPrefill
from draftwire_gateway.speculation.policy import policy_for
from draftwire_gateway.speculation.policy.fixed import Budget, Load, Outcome
from draftwire_gateway.workers.draft_client import DraftLink
from draftwire_gateway.workers.target_client import TargetLink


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
        self._new_policy = partial(policy_for, target.limits, options.num_speculative_tokens)
        self._policy, self._known_drafter = self._new_policy(), link.info
        self._collecting = link.features
        self._may_overlap = options.overlap
        self._target, self._link, self._metrics = target, link, metrics
        self._prefill = DraftPrefill(target, link, tracing, metrics)
        self._fallback_log = FallbackLog()
        self._draft_seconds = self._drafted_at = 0.0  # Of the round under way.
        self._ended_at = time.perf_counter()

    @property
    def overlaps(self) -> bool:
        """Workers that share a processor would only slow each other down."""
        ours, theirs = self._target.processors, self._link.info.processors
        is_apart = ours and theirs and ours.isdisjoint(theirs)
        return bool(self._may_overlap and is_apart and not self._link.obstacle)

    @property
    def most_rows(self) -> int:
        """For a round's prompts, whose features share the target's answer with accepted nodes'."""
        return self._link.features.rows_in_a_message * 3 // 4

    def release(self, generations: Sequence[Generation]) -> None:
        self._link.release(generations)

    async def before_verify(self, turns: Sequence[Turn], trace: RoundTrace) -> None:
        """Gives each decoding turn its tree or its fallback."""
        if self._link.info is not self._known_drafter:
            self._policy, self._known_drafter = self._new_policy(), self._link.info
        self._policy.note_idle(time.perf_counter() - self._ended_at)
        if self._link.features.are_wanted:
            await self._collect_features(turns)
        if decoding := [turn for turn in turns if turn.is_decoding]:
            await self._add_trees(decoding, self._load(turns), trace)
            self._fallback_log.note([turn.fallback for turn in decoding])
        self._drafted_at = self._ended_at = time.perf_counter()

    async def beside_verify(self, turns: Sequence[Turn]) -> None:
        """The drafter prefills the prompts that the target is prefilling."""
        if prompts := [turn for turn in turns if turn.precedes_drafting]:
            await self._prefill_if_drafts_pay(prompts, len(turns))

    def after_verify(self, turns: Sequence[Turn], response: target_pb2.VerifyResponse) -> None:
        """The target's tokens are committed by now."""
        trees, rows = [], 0
        for turn, result in zip(turns, response.results, strict=True):
            rows += turn.end - turn.start + result.verified_nodes
            if turn.proposed is not None and result.token_ids:
                trees.append((turn.proposed, result.token_ids))
            if result.top_logits:
                self._link.pass_on(turn, result.top_logits)
            if turn.wants_features:
                self._collecting.add(turn.generation.sequence_id, result.features)
        if response.rows >= rows:  # Or the target refused an item.
            verify_seconds = time.perf_counter() - self._drafted_at
            outcome = Outcome(rows, self._draft_seconds, verify_seconds, trees)
            self._policy.note_round(self._load(turns), outcome)
        self._draft_seconds, self._ended_at = 0.0, time.perf_counter()

    async def _add_trees(self, turns: Sequence[Turn], load: Load, trace: RoundTrace) -> None:
        # The drafter's absence is a better reason than the policy's, which knows nothing of it.
        obstacle = self._link.obstacle
        budget = Budget(0, obstacle) if obstacle else self._policy.budget(load)
        for turn in turns:
            useful = turn.useful_nodes
            turn.node_budget = min(budget.nodes, useful)
            turn.fallback = budget.fallback if budget.nodes < useful else None
            if not turn.generation.request.max_draft_nodes:
                turn.fallback = Fallback.REQUEST_OFF
        # One whose masks were late has its tree already.
        turns = [turn for turn in turns if turn.node_budget and not turn.generation.masking]
        if not (turns and (turns := await self._prefill.prepare(turns, self._policy))):
            return

        started = time.perf_counter()
        hop = await self._link.propose(turns, budget.tokens_per_second, budget.least_chance, trace)
        self._metrics.count_hop("propose", hop)
        if drafted := [turn for turn in turns if turn.node_budget]:
            trees = self._policy.prune(load, [turn.tree for turn in drafted])
            for turn, tree in zip(drafted, trees, strict=True):
                turn.proposed, turn.tree = turn.tree, tree
                # On graphs they would cost each request a kernel launch and a copy to the host.
                turn.top_logits = 0 if load.graphs else self._link.wanted_top_logits
        self._draft_seconds += time.perf_counter() - started

    def _load(self, turns: Sequence[Turn]) -> Load:
        # A prompt's last single row has no tree, but does take a place in the graph.
        steps = sum(turn.is_single_step for turn in turns)
        prompt_rows = sum(turn.end - turn.start for turn in turns) - steps
        return Load(steps, prompt_rows, self._target.graphs.verify)

    async def _collect_features(self, turns: Sequence[Turn]) -> None:
        self._collecting = self._link.features  # Another drafter may connect during the verify.
        wanting = [turn for turn in turns if turn.generation.request.max_draft_nodes]
        for turn in wanting:
            turn.wants_features = self._link.replica is not None
        if self._link.features.is_full:
            await self._prefill_if_drafts_pay(wanting, len(turns))
            self._link.features.trim()

    async def _prefill_if_drafts_pay(self, turns: Sequence[Turn], requests: int) -> None:
        budget = self._policy.budget(Load(requests, 0, self._target.graphs.verify))
        if budget.nodes or budget.fallback is Fallback.TIMING_PLAIN_STEP:
            await self._prefill.recall(turns := await self._link.place(turns))
            await self._prefill.run_chunk(turns, self._policy)
