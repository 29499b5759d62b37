"""One worker's life: streams of damaged requests, beside one bystander's well-formed sequence."""

import logging
from collections import Counter

from draftwire.tree import TokenTree
from draftwire.v1 import common_pb2, draft_pb2, target_pb2
from draftwire_draft.drafters import load_drafter
from draftwire_draft.worker import DraftWorker
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.models import read_family
from draftwire_target.startup.loading import TargetOptions, load_target
from tests.fuzz.mutation import Mutator
from tests.fuzz.peers import CONTEXT, SAMPLING, DraftPeer, TargetPeer, add_hidden_states

OK, INVALID = common_pb2.ITEM_STATUS_OK, common_pb2.ITEM_STATUS_INVALID
BYSTANDER, PROMPT_TOKENS, STRIDE = 0, 35, 6
NGRAM_VOCAB_SIZE = 100


class Episode:
    """The bystander first runs alone. Later it must get the same answers, in any company."""

    def __init__(self, rng):
        self.rng, self.counts = rng, Counter()
        self.text = rng.choices(range(1, self.vocab_size), k=PROMPT_TOKENS)
        self._mutator = Mutator(rng, [self.vocab_size, CONTEXT])
        self._script = self.rehearse()  # Requests, each with its answer.
        self._line = 0
        self.worker.sequences.release_stream(BYSTANDER)

    def run(self, steps):
        rng, peers = self.rng, {stream: self.new_peer() for stream in (1, 2, 3)}
        for _ in range(steps):
            self._step(dict(rng.sample(list(peers.items()), rng.choice([1, 1, 2, 3]))))
            if rng.random() < 0.05:
                self.worker.sequences.release_stream(stream := rng.choice(list(peers)))
                peers[stream] = self.new_peer()
        for stream in (BYSTANDER, *peers):
            self.worker.sequences.release_stream(stream)
        load = self.alone(self.peer_type.request_type()).load
        assert (load.sequences, load.free_kv_tokens) == (0, load.total_kv_tokens), load

    def new_peer(self):
        return self.peer_type(self.rng, self.text, self.vocab_size, self.info)

    def alone(self, request):
        return self._send({BYSTANDER: request})[BYSTANDER]

    def _step(self, peers):
        rng, requests = self.rng, {stream: peer.request() for stream, peer in peers.items()}
        damaged = [stream for stream in peers if rng.random() < 0.6]
        for stream in damaged:
            self._mutator.damage(requests[stream])
        if rng.random() < 0.5:
            requests[BYSTANDER] = self._script[self._line][0]
        responses = self._send(dict(rng.sample(list(requests.items()), len(requests))))
        if BYSTANDER in responses:
            self._check_bystander(responses[BYSTANDER])
        for stream, peer in peers.items():
            request, response = requests[stream], responses[stream]
            outcomes = [*response.lookups, *self.outcomes(response)]
            peer.note(outcomes)
            for outcome in outcomes:
                assert outcome.status != common_pb2.ITEM_STATUS_FAILED, outcome
                # A sound item's random mask and bans may leave it no token.
                has_cause = outcome.detail if stream in damaged else "every token" in outcome.detail
                assert outcome.status != INVALID or has_cause, outcome
            self.check(request, response)
            ran = any(each.status == OK for each in self.outcomes(response))
            self.counts.update(
                messages=1,
                ran=ran,
                damaged=stream in damaged,
                damaged_and_ran=ran and stream in damaged,
                invalid=any(each.status == INVALID for each in outcomes),
            )

    def _send(self, requests):
        """As WorkerHost does, but in one step even if they do not fit."""
        if sharing := [request for request in requests.values() if request.items]:
            self.worker.fit_one_step(sharing)
        for stream, request in requests.items():
            self.worker.sequences.release(stream, request.released_sequence_ids)
        return dict(zip(requests, self.worker.run(list(requests.items())), strict=True))

    def _check_bystander(self, response):
        [outcome] = self.outcomes(response)
        if outcome.status != common_pb2.ITEM_STATUS_NO_ROOM:
            assert outcome.status == OK, outcome
            assert self.is_same(response, self._script[self._line][1]), "the bystander was harmed"
            self._line = (self._line + 1) % len(self._script)
            self.counts["bystander"] += 1

    def update(self, held, end):
        return {
            "num_computed_tokens": held,
            "token_ids": self.text[held:end],
            "sampling": SAMPLING.to_proto(),
        }


class TargetEpisode(Episode):
    peer_type = TargetPeer

    def __init__(self, rng, model, options):
        rows = rng.choice([48, 144, 400])
        self.worker, self.info, *_ = load_target(
            TargetOptions(model=model, engine=options, max_num_batched_tokens=rows)
        )
        self.vocab_size = self.info.vocab_size
        super().__init__(rng)

    def rehearse(self):
        held = 0
        while len(self.text) <= CONTEXT:
            item = {"update": self.update(held, None), "tree": {}}
            [result] = self.alone(target_pb2.VerifyRequest(items=[item])).results
            held = result.outcome.num_computed_tokens
            self.text += result.token_ids
        # Each step goes on from the root of the one before, and has a chain that is right.
        requests, held = [], 0
        for end in range(PROMPT_TOKENS, CONTEXT - STRIDE, STRIDE):
            tree = TokenTree.chain(self.text[end : end + 3], [1] * 3).to_proto()
            item = {"update": self.update(held, end), "tree": tree, "top_logits": 4}
            requests.append(target_pb2.VerifyRequest(items=[item]))
            held = end
        return [(request, self.alone(request)) for request in requests]

    def outcomes(self, response):
        return [result.outcome for result in response.results]

    def is_same(self, response, expected):
        """To the bit in the logits, as far as the tree was not cut."""
        [ours], [theirs] = response.results, expected.results
        count = 1 + ours.verified_nodes
        return (ours.token_ids, ours.top_logits) == (
            theirs.token_ids[:count],
            theirs.top_logits[:count],
        )

    def check(self, request, response):
        for item, result in zip(request.items, response.results, strict=False):
            if result.outcome.status == OK:
                was_cut = bool(request.lookups) and not result.token_ids
                samples = item.HasField("tree") and not was_cut
                assert len(result.token_ids) == len(result.path) + samples, result
                assert max(result.token_ids, default=0) < self.vocab_size, result
                assert result.outcome.num_computed_tokens <= CONTEXT, result


class DraftEpisode(Episode):
    peer_type = DraftPeer

    def __init__(self, rng, name, options, target_model):
        self.worker = DraftWorker(load_drafter(name, options, target_model=target_model))
        self.info = self.worker.describe()
        self.vocab_size = _vocab_size(target_model or name)
        super().__init__(rng)

    def new_peer(self):
        peer = super().new_peer()
        if self.info.HasField("aux_spec"):
            # A head cannot tell that hidden states are wrong, and caches them under their tokens.
            peer.text = [0, *self.text[1:]]
        return peer

    def rehearse(self):
        self.text = (self.text * CONTEXT)[:CONTEXT]
        requests, held = [], 0
        for end in range(PROMPT_TOKENS, CONTEXT, STRIDE):
            # A chain's shape, unlike a searched tree's, does not depend on the rest of the batch.
            item = draft_pb2.ProposeItem(update=self.update(held, end), node_budget=2, chain=True)
            add_hidden_states(item, self.info)
            requests.append(draft_pb2.ProposeRequest(items=[item]))
            held = end
        return [(request, self.alone(request)) for request in requests]

    def outcomes(self, response):
        return response.outcomes

    def is_same(self, response, expected):
        ours, theirs = ([p.tree.token_ids for p in each.proposals] for each in (response, expected))
        return ours == theirs  # Both are empty where lookup has no guess.

    def check(self, request, response):
        budget = max((item.node_budget for item in request.items), default=0)
        for proposal in response.proposals:
            tree = TokenTree.from_proto(proposal.tree)
            assert len(tree) <= budget, proposal
            assert all(0 <= prob <= 1 for prob in tree.probs), proposal


def _vocab_size(name):
    return (
        NGRAM_VOCAB_SIZE
        if name == "ngram"
        else read_family(open_checkpoint(name)).config.vocab_size
    )


class RaiseErrors(logging.Handler):
    """A worker logs the exceptions that it survives. Here none is expected."""

    def emit(self, record):
        if record.levelno >= logging.WARNING and (record.exc_info or "capture" in record.msg):
            raise AssertionError(record.getMessage()) from (record.exc_info or [None] * 2)[1]
