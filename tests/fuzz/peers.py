"""Stand-ins for gateways. They send valid requests of every kind, and track what a worker holds."""

import numpy as np

from draftwire.hidden_states import row_bytes
from draftwire.sampling import LogitsAdjustment, SamplingOptions
from draftwire.tree import MAX_DRAFT_NODES, Draw, TokenTree
from draftwire.v1 import common_pb2, draft_pb2, target_pb2

CONTEXT = 128
SEQUENCES = 4
SAMPLING = SamplingOptions(0.8, top_k=40, top_p=0.95, seed=7)


class Peer:
    def __init__(self, rng, text, vocab_size, info):
        """Sequences often follow `text`, so that they share pages and have long paths accepted."""
        self.rng, self.text, self.vocab_size, self.info = rng, text, vocab_size, info
        self.held = {}

    def request(self):
        rng, request = self.rng, self.request_type()
        for sequence_id in range(SEQUENCES):
            if self.flip(0.06):
                request.released_sequence_ids.append(sequence_id)
                self.held.pop(sequence_id, None)
            if self.flip(0.06):
                token_ids = self._tokens(0, rng.randrange(CONTEXT))
                request.lookups.add(sequence_id=sequence_id, token_ids=token_ids)
        for sequence_id in rng.sample(range(SEQUENCES), rng.choice([0, 1, 1, 1, 2, 2, 3, 4])):
            self.fill(request.items.add(update=self._update(sequence_id)))
        self.finish(request)
        return request

    def note(self, outcomes):
        self.held |= {each.sequence_id: each.num_computed_tokens for each in outcomes}

    def flip(self, share):
        return self.rng.random() < share

    def _update(self, sequence_id):
        rng, held = self.rng, self.held.get(sequence_id, 0)
        if held >= CONTEXT or self.flip(0.15):
            held = rng.choice([rng.randrange(min(held + 1, CONTEXT)), max(held - 1, 0)])
        to_page_end = 32 - held % 32
        count = rng.choice([1, 1, 1, 1, 2, 5, to_page_end, to_page_end + 1, CONTEXT])
        return common_pb2.SequenceUpdate(
            sequence_id=sequence_id,
            num_computed_tokens=held,
            token_ids=self._tokens(held, min(count, CONTEXT - held)),
            sampling=self._sampling().to_proto(),
        )

    def _tokens(self, start, count):
        if self.flip(0.8):
            return self.text[start : start + count]
        return self.rng.choices(self._some_tokens(5), k=count)

    def _some_tokens(self, count):
        return self.rng.sample(range(self.vocab_size), count)

    def _sampling(self):
        rng = self.rng
        if self.flip(0.5):
            return SAMPLING
        adjustment = LogitsAdjustment(
            rng.randrange(CONTEXT),
            tuple(self._some_tokens(rng.choice([0, 3, self.vocab_size - 1, self.vocab_size]))),
            rng.randrange(CONTEXT),
            {token: rng.choice([-100, 1, 100]) for token in self._some_tokens(rng.randrange(3))},
            *(rng.choice(each) for each in ([1, 0.01, 100], [0, -2, 2], [0, -2, 2])),
        )
        return SamplingOptions(
            rng.choice([0, 1e-44, 0.5, 1, 100]),
            rng.choice([0, 0, 1, 3, self.vocab_size]),
            rng.choice([1, 1, 0.9, 1e-44]),
            rng.getrandbits(64),
            rng.choice([0, 0, 1e-44, 0.1, 1]),
            adjustment if self.flip(0.5) else None,
        )

    def tree(self, length, *, drawn=False):
        rng, nodes, depths = self.rng, {}, [0]
        for _ in range(rng.choice([0, 1, 3, 8, 8, 20, MAX_DRAFT_NODES])):
            parent = rng.choice([len(nodes), rng.randint(0, len(nodes))])
            right = self.text[(length + depths[parent]) % len(self.text)]
            node = parent, right if self.flip(0.6) else rng.randrange(self.vocab_size)
            if node not in nodes:
                nodes[node] = None
                depths.append(depths[parent] + 1)
        parents, token_ids = zip(*nodes, strict=True) if nodes else ((), ())
        draws = []
        for node in sorted(set(parents)) if drawn else ():
            children = [token for parent, token in nodes if parent == node]
            tokens = tuple(dict.fromkeys(children + self._some_tokens(rng.choice([0, 4, 32]))))[:32]
            draws.append(Draw(node, tokens, tuple(rng.gauss(0, 5) for _ in tokens)))
        return TokenTree(token_ids, parents, (0.5,) * len(nodes), tuple(draws)).to_proto()


class TargetPeer(Peer):
    request_type = target_pb2.VerifyRequest

    def fill(self, item):
        rng, update = self.rng, item.update
        if has_tree := self.flip(0.8):
            drawn = update.sampling.temperature and self.flip(0.2)
            item.tree.CopyFrom(
                self.tree(update.num_computed_tokens + len(update.token_ids), drawn=drawn)
            )
            item.tree.SetInParent()
        if has_tree and self.flip(0.2):
            size = -(-self.vocab_size // 8)
            item.masks.extend(
                rng.choice([b"", rng.randbytes(size), (1 << token).to_bytes(size, "little")])
                for token in [*item.tree.token_ids, 0]
            )
        if self.flip(0.25):
            item.logprobs = rng.choice([0, 1, 20])
            scored = rng.randint(0, len(update.token_ids) - has_tree)
            item.scored_token_ids.extend(rng.choices(range(self.vocab_size), k=scored))
        item.top_logits, item.return_aux_hidden_states = rng.choice([0, 0, 6, 64]), self.flip(0.25)

    def finish(self, request):
        rng, shape = self.rng, self.info.shape
        if self.flip(0.3):
            request.prefill_rows = rng.choice([0, 5, CONTEXT])
            for update in (item.update for item in request.items):
                request.lookups.add(
                    sequence_id=update.sequence_id,
                    token_ids=self.text[: update.num_computed_tokens],
                )
        while not request.items and self.flip(0.7):
            start, end = sorted(rng.choices(range(rng.choice([30, CONTEXT + 1])), k=2))
            request.recompute.ranges.add(sequence_id=rng.randrange(SEQUENCES), start=start, end=end)
        if request.recompute.ranges or any(item.return_aux_hidden_states for item in request.items):
            states = rng.sample(range(shape.layers + 1), rng.randint(1, 3))
            kv = rng.sample(range(len(shape.kv_widths)), rng.randint(0, 2))
            request.aux_spec.state_layers.extend(sorted(states))
            request.aux_spec.kv_layers.extend(sorted(kv))


class DraftPeer(Peer):
    request_type = draft_pb2.ProposeRequest

    def fill(self, item):
        rng, update = self.rng, item.update
        length = update.num_computed_tokens + len(update.token_ids)
        add_hidden_states(item, self.info)
        if length > 1:
            item.node_budget = rng.choice([0, 1, 2, 3, 4, 8, 8, 20, MAX_DRAFT_NODES])
        item.chain = self.flip(0.1)
        if update.sampling.temperature and self.flip(0.3):
            item.draw, item.vocab_size = True, self.vocab_size

    def finish(self, request):
        # At any other rate a tree depends on the clock, and a seed would not replay.
        request.tokens_per_second = self.rng.choice([0, 0, 1e-9, 1e9])
        request.min_prob = self.rng.choice([0, 0, 0.02])


def add_hidden_states(item, info):
    """Made up, but the same for the same place."""
    if info.HasField("aux_spec"):
        update, values = item.update, row_bytes(info.aux_spec, info.target_shape) // 2
        item.aux_hidden_states.start, end = (
            max(update.num_computed_tokens - 1, 0),
            update.num_computed_tokens + len(update.token_ids) - 1,
        )
        rows = np.sin(np.arange(item.aux_hidden_states.start * values, end * values)).astype(
            np.float32
        )
        item.aux_hidden_states.rows = (rows.view(np.uint32) >> 16).astype("<u2").tobytes()
