"""The Verify contract, over real gRPC."""

import queue

import grpc
import pytest
import torch

from draftwire.v1 import common_pb2 as common
from draftwire.v1 import target_pb2, target_pb2_grpc
from draftwire_engine.engine import Engine
from draftwire_target.verify import hidden_states, transfers
from tests.support.engines import load, step_by_step
from tests.support.services import eventually, is_idle, target_info

PROMPT = [5, 6, 7]


class Verifier:
    def __init__(self, address):
        self._channel, self._outbox = grpc.insecure_channel(address), queue.Queue()
        self.stub = target_pb2_grpc.TargetServiceStub(self._channel)
        self._replies = self.stub.Verify(iter(self._outbox.get, None))

    def __call__(self, *items, **fields):
        self._outbox.put(target_pb2.VerifyRequest(items=items, **fields))
        return next(self._replies)

    def close(self):
        self._channel.close()
        self._outbox.put(None)


@pytest.fixture
def connect():
    opened = []
    yield lambda target: opened.append(Verifier(target.address)) or opened[-1]
    for verifier in opened:
        verifier.close()


def item(tokens=PROMPT, *, sequence=1, held=0, nodes=(), sampling=None, **fields):
    """`nodes` are (token, parent) pairs, or None for a prompt chunk."""
    update = {"sequence_id": sequence, "num_computed_tokens": held, "token_ids": tokens}
    if nodes is not None and "tree" not in fields:
        token_ids, parents = zip(*nodes, strict=True) if nodes else ((), ())
        fields["tree"] = {"token_ids": token_ids, "parents": parents, "probs": [1] * len(nodes)}
    return target_pb2.VerifyItem(update=update | {"sampling": sampling or {"top_p": 1}}, **fields)


def adjusted(**fields):
    return {"top_p": 1, "adjustment": {"repetition_penalty": 1, **fields}}


def drawn(token_ids, logits, node=0, temperature=1):
    draw = {"node": node, "token_ids": token_ids, "logits": logits}
    tree = {"token_ids": [1], "parents": [0], "probs": [1], "draws": [draw]}
    return item(tree=tree, sampling={"top_p": 1, "temperature": temperature})


def test_the_matching_path_is_accepted_and_followed_by_a_bonus_token(connect, target, plain):
    a, b, c, d = plain.generate(PROMPT, max_tokens=4).wait().token_ids
    verify = connect(target)
    # The right token also stands under a wrong parent, and twice under the right one.
    nodes = [(a + 1, 0), (b, 1), (a, 0), (a, 0), (b + 1, 3), (b, 4), (c + 1, 6)]
    response = verify(item(nodes=nodes), batch_id=9)
    [result] = response.results
    assert (result.token_ids, result.path, result.verified_nodes) == ([a, b, c], [4, 6], 7)
    assert (response.batch_id, response.rows, result.outcome.num_computed_tokens) == (9, 10, 5)
    assert response.timings.compute_seconds > 0
    assert verify(item([c], held=5)).results[0].token_ids == [d]


def test_top_logits_come_for_each_verified_node(connect, target, tiny):
    [result] = connect(target)(item(nodes=[(9, 0)], top_logits=3)).results
    expected = torch.stack(step_by_step(load(tiny), [*PROMPT, 9])[2:]).topk(3)
    assert [list(node.token_ids) for node in result.top_logits] == expected.indices.tolist()
    assert [list(node.logits) for node in result.top_logits] == expected.values.tolist()


def test_a_worker_that_holds_less_asks_for_the_rest_and_one_that_holds_more_rewinds(
    connect, target
):
    verify = connect(target)
    assert verify(item([5], nodes=None)).results[0].token_ids == []
    outcome = verify(item([7], held=2)).results[0].outcome
    assert (outcome.status, outcome.num_computed_tokens) == (common.ITEM_STATUS_RESEND, 1)
    first = verify(item([6, 7], held=1)).results[0]
    assert verify(item([7], held=2)).results[0] == first == verify(item()).results[0]


def test_a_rewind_into_a_shared_page_leaves_its_other_user_alone(connect, target, plain):
    verify, prompt = connect(target), list(range(100, 170))
    verify(item(prompt, nodes=None))
    lookup = {"sequence_id": 2, "token_ids": prompt}
    assert verify(lookups=[lookup]).lookups[0].num_computed_tokens == len(prompt)
    changed, kept = verify(item([9] * 20, held=40, sequence=2), item([9], held=70)).results
    for result, tokens in ((changed, prompt[:40] + [9] * 20), (kept, [*prompt, 9])):
        assert result.token_ids == plain.generate(tokens, max_tokens=1).wait().token_ids


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (item([]), "at least one token"),
        (item([330]), "below 330"),
        (item([1] * 513), "limit of 512"),
        (item(nodes=[(2**32 - 1, 0)]), "below 330"),
        (item(nodes=[(1, 1)]), "parent before"),
        (item(nodes=[(1, 0)] * 63), "at most 62"),
        (item(tree={"token_ids": [1]}), "one parent"),
        (item(top_logits=65), "top_logits"),
        (item(sampling={"temperature": float("nan"), "top_p": 1}), "temperature"),
        (item(sampling={"top_p": 0}), "top_p"),
        (item(sampling={"top_p": 1, "min_p": 2}), "min_p"),
        (item(sampling={"top_p": 1, "adjustment": {}}), "repetition_penalty"),
        (item(sampling=adjusted(logit_bias={330: 1})), "below 330"),
        (item(sampling=adjusted(banned_token_ids=[330])), "below 330"),
        (item(sampling=adjusted(banned_token_ids=[1] * 2049)), "2048 tokens may be banned"),
        (item(masks=[b""], nodes=None), "one for the root"),
        (item(masks=[b"", b""]), "one for the root"),
        (item(masks=[b"x"]), "42 bytes"),
        (item(logprobs=21), "logprobs"),
        (item(logprobs=0, scored_token_ids=[1, 2, 3]), "before the root"),
        (item(logprobs=0, scored_token_ids=[330]), "below 330"),
        (drawn([1, 330], [0, 0]), "below 330"),
        (drawn([2, 1], [0, 0]), "first tokens"),
        (drawn([1, 1], [0, 0]), "each with a logit"),
        (drawn([1], [float("nan")]), "finite"),
        (drawn([1], [0], node=1), "its parents"),
        (drawn([1], [0], temperature=0), "above zero"),
        (item(sequence=2), "one item for each"),
    ],
)
def test_a_malformed_item_is_refused_alone(connect, target, plain, bad, cause):
    good, refused = connect(target)(item(sequence=2), bad).results
    assert refused.outcome.status == common.ITEM_STATUS_INVALID
    assert cause in refused.outcome.detail
    assert good.token_ids == plain.generate(PROMPT, max_tokens=1).wait().token_ids


def test_a_lookup_with_an_unknown_token_is_refused_alone(connect, target):
    lookups = [{"sequence_id": 1, "token_ids": [1, 330]}, {"sequence_id": 2, "token_ids": [1]}]
    bad, good = connect(target)(lookups=lookups).lookups
    assert (bad.status, bad.detail) == (common.ITEM_STATUS_INVALID, "token ids must be below 330")
    assert good.status == common.ITEM_STATUS_OK


@pytest.mark.parametrize("name", ["items", "lookups", "released_sequence_ids"])
def test_a_request_with_too_long_a_list_gets_one_refusal(connect, target, name):
    verify, entries = connect(target), [0 if name.endswith("ids") else {}] * 8193
    response = verify(*entries) if name == "items" else verify(**{name: entries})
    [result] = response.results
    assert "at most 8192" in result.outcome.detail
    assert not response.lookups
    assert verify(item()).results[0].token_ids


@pytest.mark.parametrize("mode", ["recompute", "interrupt", "sync", "capture_graphs"])
def test_a_mode_that_runs_no_items_refuses_them(connect, target, mode):
    verify = connect(target)
    [result] = verify(item(), item(sequence=2), **{mode: {}}).results
    assert result.outcome.detail == f"a request in the mode {mode} has no items"
    assert verify(**{mode: {}}).HasField("graphs")


def test_too_many_ranges_to_recompute_get_one_refusal(connect, target):
    [result] = connect(target)(recompute={"ranges": [{}] * 8193}).results
    assert "at most 8192 ranges" in result.outcome.detail


def test_a_tree_is_cut_before_its_item_is_refused_for_room(connect, services, tiny):
    small = services.target(tiny, max_model_len=32, max_num_batched_tokens=30)
    verify, chain = connect(small), [(1, parent) for parent in range(9)]
    cut, refused = verify(item([1] * 25, nodes=chain), item(sequence=2)).results
    assert (cut.verified_nodes, refused.outcome.status) == (5, common.ITEM_STATUS_NO_ROOM)
    assert verify(item([1] * 5, held=25, nodes=chain)).results[0].verified_nodes == 2


def test_sequences_belong_to_their_stream_and_end_with_it(connect, services, tiny):
    target = services.target(tiny)
    first, second = connect(target), connect(target)
    first(item(), item(sequence=2))
    assert second(item([1], held=3)).results[0].outcome.status == common.ITEM_STATUS_RESEND
    assert second(released_sequence_ids=[1]).load.sequences == 2
    assert first(released_sequence_ids=[1]).load.sequences == 1
    first.close()
    eventually(lambda: is_idle(target_info(target.address)))


def test_a_step_that_raises_drops_its_sequences_and_the_stream_lives(connect, target, monkeypatch):
    verify = connect(target)
    verify(item())
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "forward", lambda *_: 1 / 0)
        outcome = verify(item([1], held=3)).results[0].outcome
    assert (outcome.status, outcome.num_computed_tokens) == (common.ITEM_STATUS_FAILED, 0)
    assert verify(item()).results[0].outcome.status == common.ITEM_STATUS_OK


def test_hidden_states_are_those_of_the_accepted_path_and_a_recompute_gives_the_same(
    connect, target, plain
):
    a, b = plain.generate(PROMPT, max_tokens=2).wait().token_ids
    verify, spec = connect(target), {"state_layers": [1, 2], "kv_layers": [1]}
    tree = item(nodes=[(a + 1, 0), (a, 0), (b + 1, 2), (b, 2)], return_aux_hidden_states=True)
    chunk = item([*PROMPT, a, b], sequence=2, nodes=None, return_aux_hidden_states=True)
    ours, theirs, unasked = verify(tree, chunk, item(sequence=3), aux_spec=spec).results
    row = 2 * (2 * 72 + 2 * 48)
    assert (len(ours.aux_hidden_states.rows), ours.aux_hidden_states) == (
        5 * row,
        theirs.aux_hidden_states,
    )
    assert not unasked.aux_hidden_states.rows

    ranges = [
        {"sequence_id": key, "start": start, "end": 5} for key, start in [(1, 2), (9, 0), (1, 7)]
    ]
    again, unknown, beyond = verify(recompute={"ranges": ranges}, aux_spec=spec).recomputed
    assert (again.start, again.rows) == (2, ours.aux_hidden_states.rows[2 * row :])
    assert not unknown.rows + beyond.rows


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (None, "needs the request's aux_spec"),
        ({}, "names no layer"),
        ({"state_layers": [3]}, "state_layers must rise, and be below 3"),
        ({"state_layers": [1, 1]}, "must rise"),
        ({"kv_layers": [2]}, "kv_layers must rise, and be below 2"),
    ],
)
def test_a_bad_spec_harms_only_the_items_that_ask_for_hidden_states(connect, target, spec, cause):
    asking, other = connect(target)(
        item(return_aux_hidden_states=True), item(sequence=2), aux_spec=spec
    ).results
    assert (asking.outcome.status, cause in asking.outcome.detail) == (
        common.ITEM_STATUS_INVALID,
        True,
    )
    assert other.token_ids


def test_a_long_prompts_rows_are_read_apart_and_unread_ones_are_bounded(
    connect, target, monkeypatch
):
    verify, prompt, row = connect(target), list(range(1, 21)), 2 * 72

    def prefill(sequence, **fields):
        asking = item(prompt, sequence=sequence, return_aux_hidden_states=True)
        [result] = verify(asking, aux_spec={"state_layers": [1]}, **fields).results
        assert result.token_ids
        return result

    def read(result):
        request = target_pb2.ReadAuxTransferRequest(ticket=result.aux_transfer.ticket)
        return list(verify.stub.ReadAuxTransfer(request))

    inline = prefill(1).aux_hidden_states.rows
    monkeypatch.setattr(hidden_states, "_MAX_INLINE_PROMPT_BYTES", 10 * row)
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 8 * row)
    monkeypatch.setattr(transfers, "_MAX_UNREAD_BYTES", 40 * row)
    first, second, third = map(prefill, (2, 3, 4))
    assert not first.aux_hidden_states.rows + third.aux_hidden_states.rows
    assert (first.aux_transfer.end, third.HasField("aux_transfer")) == (20, False)
    pieces = read(first)
    assert [each.start for each in pieces] == [0, 8, 16]
    assert b"".join(each.rows for each in pieces) == inline
    assert not read(first)
    # Reading made room for one, and a release makes room for another.
    assert prefill(5).HasField("aux_transfer")
    assert prefill(6, released_sequence_ids=[3]).HasField("aux_transfer")
    assert not read(second)


def passes(verify, first):
    """The responses to one request, given its first."""
    responses = [first, *first.later]
    while responses[-1].more:
        responses += [response := next(verify._replies), *response.later]
    return responses


def test_steps_give_what_one_request_for_each_would_and_end_at_a_stop_token(connect, target, plain):
    options = {"max_tokens": 9, "ignore_eos": True, "frequency_penalty": 2}
    expected = plain.generate(PROMPT, **options).wait().token_ids
    verify, sampling = connect(target), adjusted(frequency_penalty=2, prompt_length=3)
    for stops, count in (([], 9), ([expected[4]], expected.index(expected[4]) + 1)):
        first = verify(item(sampling=sampling, stop_token_ids=stops), item(sequence=2), max_steps=9)
        responses = passes(verify, first)
        assert [each.results[0].token_ids[0] for each in responses] == expected[:count]
        assert responses[-1].results[1].outcome.num_computed_tokens == len(PROMPT) + count - 1
    assert not verify(item(nodes=None), max_steps=9).more


def test_a_lookup_and_its_prefill_share_a_request(connect, services, tiny, plain):
    prompt, verify = list(range(1, 101)), connect(services.target(tiny))
    verify(item(prompt[:64]))

    def look_up(sequences, **fields):
        lookups = [{"sequence_id": n, "token_ids": prompt[:-1]} for n in sequences]
        items = [item(prompt[-1:], sequence=n, held=99) for n in sequences]
        return verify(*items, lookups=lookups, **fields)

    response = look_up([3, 4, 5], prefill_rows=40)
    assert [each.num_computed_tokens for each in response.lookups] == [64] * 3
    assert [each.outcome.num_computed_tokens for each in response.results] == [100, 70, 65]
    first = plain.generate(prompt, max_tokens=1).wait().token_ids
    assert [each.token_ids for each in response.results] == [first, [], []]
