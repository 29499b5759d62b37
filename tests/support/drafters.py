"""Drafters that watch or misbehave, for the real draft service to run."""

import random
import threading
from dataclasses import replace
from types import SimpleNamespace

from draftwire.tree import Draw, TokenTree
from draftwire.v1 import common_pb2, draft_pb2
from draftwire_draft.drafters.ngram import NgramDrafter


class Modelless(NgramDrafter):
    """Unlike ngram, it gets asked."""

    def describe(self):
        return draft_pb2.DraftServiceInfoResponse(drafter="test")


class Watched:
    """Records each call, and holds it up while `gate` is closed."""

    def __init__(self, drafter=None):
        self._drafter = drafter or Modelless()
        self.calls = []
        self.gate = threading.Event()
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self._drafter, name)

    def propose(self, jobs):
        self.calls.append(jobs)
        assert self.gate.wait(60)
        return self._drafter.propose(jobs)


class Hostile(Modelless):
    """Sends random, oversized and malformed trees, and sometimes raises."""

    def __init__(self):
        super().__init__()
        self._rng = random.Random(0)

    def propose(self, jobs):
        if self._rng.random() < 0.05:
            raise RuntimeError("no")
        return [SimpleNamespace(write_to=lambda m: m.CopyFrom(self._garbage())) for _ in jobs]

    def _garbage(self):
        rng = self._rng
        nodes = rng.choice([1, 5, 40, 62, 63, 500])
        return common_pb2.TokenTree(
            token_ids=rng.choices(range(rng.choice([330, 330, 340, 2**32])), k=nodes),
            parents=[rng.randint(0, i + (rng.random() < 0.02)) // 9 * 9 for i in range(nodes)]
            if rng.random() < 0.8
            else rng.choices(range(2**32), k=nodes),
            probs=[rng.choice([float("nan"), 0.9, 7])] * (nodes - (rng.random() < 0.1)),
        )


class Scripted(Modelless):
    """Draws chains whose first `right` tokens follow `truth`, each from a fair coin."""

    def __init__(self, truth, right):
        super().__init__()
        self._truth, self._right = truth, right

    def propose(self, jobs):
        return [self._chain(job.update.end, job.node_budget) for job in jobs]

    def _chain(self, length, nodes):
        ahead = self._truth[length : length + nodes]
        tokens = [token ^ (depth >= self._right) for depth, token in enumerate(ahead)]
        draws = tuple(Draw(node, (t, t ^ 1), (0, 0)) for node, t in enumerate(tokens))
        return replace(TokenTree.chain(tokens, [0.5] * nodes), draws=draws)
