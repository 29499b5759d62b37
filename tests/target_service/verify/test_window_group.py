"""A target that gives back window pages computes the bits of one that keeps them all."""

import random
from unittest.mock import patch

import pytest
import torch

from draftwire.hidden_states import row_bytes
from draftwire.v1 import common_pb2, target_pb2
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.kv_cache.sizes import KvSizes
from draftwire_engine.options import EngineOptions
from draftwire_engine.platform import device
from draftwire_target.parallel import leading_engine
from draftwire_target.worker import TargetWorker
from tests.support.checkpoints import random_family, save
from tests.support.graphs import Capture
from tests.target_service import test_tensor_parallel

ROWS = 80

spread = test_tensor_parallel.spread


class Target:
    """It fills every page with NaNs as soon as the window group has freed it."""

    def __init__(self, folder, pages, window_pages, rows, kv_layers, ranks=1, **options):
        options |= {"max_cudagraph_capture_size": 8, "max_num_batched_tokens": rows}
        with (
            patch.object(KvSizes, "divide", return_value=(pages, window_pages)),
            leading_engine(open_checkpoint(folder), EngineOptions(**options), ranks) as self.engine,
        ):
            self.worker = TargetWorker(self.engine, rows, None)
        self.spec = common_pb2.AuxSpec(state_layers=[1, 2], kv_layers=kv_layers)
        self.row_bytes = row_bytes(self.spec, self.engine.config.shape())

    def ask(self, **fields):
        for stored in self.engine.cache.tensors(windowed=True):
            stored[:, self.engine.pool._windows._empty] = torch.nan
        request = target_pb2.VerifyRequest(aux_spec=self.spec, **fields)
        return self.worker.run([(0, request)])[0]

    def whole(self, tokens, tree=None):
        [result] = self.ask(items=[item(0, tokens, 0, tree)]).results
        return result


def item(sequence, tokens, held, tree):
    update = {"sequence_id": sequence, "num_computed_tokens": held, "token_ids": tokens[held:]}
    update["sampling"] = {"top_p": 1}
    return {"update": update, "tree": tree, "top_logits": 3, "return_aux_hidden_states": True}


def tree_for(oracle, rng, tokens):
    """Its accepted nodes are out of place."""
    tree = {"token_ids": [], "parents": [], "probs": []}
    for depth in range(rng.randrange(4)):
        right = oracle.whole(tokens, tree).token_ids[-1]
        tree["token_ids"] += [int(not right), right]
        tree["parents"] += [2 * depth] * 2
        tree["probs"] += [1, 1]
    return tree


@pytest.mark.parametrize(
    ("family", "kv_layers", "way"),
    [
        ("gemma4-small", [1, 2], "eager"),
        ("qwen2", [0, 1], "graphs"),
        ("qwen3.5", [], "eager"),
        ("mistral", [1], "eager"),
        ("mistral-mixed", [1], "no prefix cache"),
    ],
)
def test_chunks_trees_hits_rewinds_and_recomputes(tmp_path, monkeypatch, family, kv_layers, way):
    folder = save(random_family(family), tmp_path, corpus=None)
    oracle = Target(folder, 16, 0, 512, kv_layers, enable_prefix_caching=False)
    if way == "graphs":
        monkeypatch.setattr(device, "graph_capture", lambda _: Capture())
    caching = way != "no prefix cache"
    target = Target(folder, 60, 14, ROWS, kv_layers, enable_prefix_caching=caching)
    rng, size = random.Random(0), target.row_bytes
    tokens, hits, replayed = [[], []], 0, 0
    for turn in range(4):
        for sequence, past in enumerate([rng.choice(tokens), rng.choice(tokens)]):
            kept = past[: len(past) - rng.choice([0, 5, 70])][:170]
            tokens[sequence] = kept + rng.choices(range(300), k=rng.randint(1, 110))
        lookups = [{"sequence_id": i, "token_ids": each[:-1]} for i, each in enumerate(tokens)]
        held = [each.num_computed_tokens for each in target.ask(lookups=lookups).lookups]
        hits += sum(held)

        for _ in range(7):
            items = []
            for sequence, own in enumerate(tokens):
                start = max(held[sequence] - rng.choice([0, 0, 0, 0, 1, 6, 50]), 0)
                end = min(start + (ROWS - 20 if sequence else 7), len(own))
                tree = tree_for(oracle, rng, own) if end == len(own) else None
                items.append((own[:end], start, tree))
            results = target.ask(items=[item(i, *each) for i, each in enumerate(items)]).results
            for sequence, ((own, start, tree), ours) in enumerate(zip(items, results, strict=True)):
                held[sequence] = ours.outcome.num_computed_tokens
                if ours.outcome.status != common_pb2.ITEM_STATUS_RESEND:
                    theirs = oracle.whole(own, tree)
                    assert (ours.path, ours.top_logits) == (theirs.path, theirs.top_logits)
                    assert (
                        ours.aux_hidden_states.rows == theirs.aux_hidden_states.rows[start * size :]
                    )
                    tokens[sequence] += ours.token_ids

        rows = oracle.whole(tokens[1][: held[1]]).aux_hidden_states.rows
        at = rng.randrange(held[1]) if turn else 0
        for _ in range(9):
            wanted = {"sequence_id": 1, "start": at, "end": at + 40}
            [found] = target.ask(recompute={"ranges": [wanted]}).recomputed
            assert found.rows in (b"", rows[at * size : (at + 40) * size])
            at, replayed = (
                at + len(found.rows) // size,
                replayed + len(target.worker._recomputer._keys),
            )
        assert at == held[1]
    assert replayed
    assert (hits > 200) == caching
    target.worker.sequences.release_stream(0)
    free = target.worker.load()
    assert (free.free_kv_tokens, free.free_window_tokens) == (60 * 32, free.total_window_tokens)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
def test_the_kv_of_a_layer_that_has_none_is_refused(tmp_path, family):
    target = Target(save(random_family(family), tmp_path, corpus=None), 16, 0, ROWS, [0])
    outcome = target.whole([1, 2]).outcome
    assert outcome.status == common_pb2.ITEM_STATUS_INVALID
    assert "layer 0, which caches no keys and values" in outcome.detail


def test_a_replay_gives_its_pages_to_a_request(tmp_path):
    target = Target(save(random_family("mistral"), tmp_path, corpus=None), 60, 8, ROWS, [])
    target.whole([1])
    tokens = list(range(240))
    for start in range(0, 240, ROWS):
        target.ask(items=[item(2, tokens[: start + ROWS], start, None)])
    assert (
        target.ask(recompute={"ranges": [{"sequence_id": 2, "start": 0, "end": 70}]})
        .recomputed[0]
        .rows
    )
    [result] = target.ask(items=[item(1, [7] * ROWS, 0, None)]).results
    assert (result.outcome.status, result.outcome.num_computed_tokens) == (
        common_pb2.ITEM_STATUS_OK,
        ROWS,
    )
    assert not target.worker._recomputer._keys


@pytest.mark.usefixtures("spread")
@pytest.mark.parametrize(("family", "kv_layers"), [("mistral-mixed", [1]), ("qwen3.5", [])])
def test_every_rank_follows_the_window_table(tmp_path, family, kv_layers):
    folder = save(random_family(family), tmp_path, corpus=None)
    oracle = Target(folder, 8, 0, 160, kv_layers, ranks=2)
    target, rng = Target(folder, 30, 12, ROWS, kv_layers, ranks=2), random.Random(0)
    tokens = list(range(126))
    for start in (0, 50):
        target.ask(items=[item(1, tokens[: start + 50], start, None)])
    assert target.engine.pool.pages_of((0, 1)).windowed[:2] == [0, 0]
    target.worker.sequences.release_stream(0)

    [outcome] = target.ask(lookups=[{"sequence_id": 2, "token_ids": tokens[:99]}]).lookups
    assert outcome.num_computed_tokens == 99
    for _ in range(2):
        tree = tree_for(oracle, rng, tokens)
        [ours] = target.ask(items=[item(2, tokens, outcome.num_computed_tokens, tree)]).results
        assert ours.path
        assert ours.top_logits == oracle.whole(tokens, tree).top_logits
        tokens, outcome = [*tokens, *ours.token_ids], ours.outcome
