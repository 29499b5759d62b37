"""A prediction's way in, and its counts' way out."""

import pytest

from draftwire.client.options import build_request
from draftwire.tree import TokenTree
from draftwire.v1.gateway_pb2 import Chunk, Finish, SpeculationCounts
from draftwire.v1.target_pb2 import VerifyResult
from draftwire_gateway.batch import Proposal
from draftwire_gateway.entrypoints.http.common.usage import Usage
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.entrypoints.http.openai.completion_request import CompletionRequest
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.validation import MAX_PREDICTION_BYTES, validate
from draftwire_gateway.observability.metrics import Metrics
from draftwire_gateway.observability.stats import SequenceStats
from draftwire_gateway.structured.constraint import Constraint
from tests.support.chats import HELLO, matcher_of, served


def test_every_api_gives_the_same_tokens():
    model, parts = served(), [{"type": "text", "text": text} for text in ("the f", "ox")]
    messages = [build_request("hi", {"prediction": "the fox"})]
    for content in ("the fox", parts):
        given = {"prediction": {"type": "content", "content": content}}
        messages += ChatRequest.model_validate(given | {"messages": HELLO}).to_requests(0)
        messages += CompletionRequest.model_validate(given | {"prompt": "hi"}).to_requests(0)
    expected = tuple(model.codec.encode("the fox", add_special_tokens=False))
    assert [validate(each, model).prediction for each in messages] == [expected] * 5


def test_a_long_prediction_is_cut_and_a_huge_one_refused(plain):
    options = {"max_tokens": 8, "temperature": 0}
    answer = plain.generate("hi", prediction="x" * MAX_PREDICTION_BYTES, **options).wait()
    assert answer.token_ids == plain.generate("hi", **options).wait().token_ids
    with pytest.raises(InvalidRequest, match="prediction may have 1048576 bytes"):
        validate(build_request("hi", {"prediction": "é" * MAX_PREDICTION_BYTES}), served())


def test_only_verified_nodes_count_and_only_emitted_ones_are_accepted():
    stats = SequenceStats(Metrics("model"), 1, 0)
    proposal = Proposal(None, TokenTree.chain(range(6), [1] * 6), predicted=(2, 3, 4, 5, 6))
    result = VerifyResult(path=[1, 2, 3, 4], verified_nodes=5)
    stats.count_round(proposal, result, Chunk(token_ids=range(3), drafted_tokens=3), 0)
    counts = stats.counts
    assert (counts.accepted_prediction_tokens, counts.rejected_prediction_tokens) == (2, 2)


def test_usage_adds_up_the_choices():
    usage = Usage()
    counts = SpeculationCounts(accepted_prediction_tokens=5, rejected_prediction_tokens=1)
    for choice in range(2):
        usage.finish(Finish(choice=choice, speculation=counts))
    details = usage.usage()["completion_tokens_details"]
    assert (details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]) == (10, 2)


def test_a_grammar_renumbers_the_predicted_nodes():
    model = served()
    a, b, x = (model.codec.encode(letter)[0] for letter in "abx")
    tree = TokenTree((x, a, b), (0, 0, 0), (0.3,) * 3)
    masked = Constraint(matcher_of(model, regex="[ab]+"), model).mask([], tree, predicted=(1, 3))
    assert (masked.tree.token_ids, masked.predicted) == ((a, b), (2,))
