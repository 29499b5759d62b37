"""The masks of a thinking budget, for each family's markers, as a target would follow them."""

import re

import pytest

from draftwire.client.options import build_request
from draftwire.tree import TokenTree
from draftwire_gateway.batch import MAX_STEPS, Proposal, ScheduledSequence
from draftwire_gateway.entrypoints.http.openai.chat_request import ChatRequest
from draftwire_gateway.formats.reasoning import REASONING_FORMATS
from draftwire_gateway.inputs.validation import validate
from draftwire_gateway.structured.thinking_budget import ThinkingBudget
from tests.support.chats import HELLO, parsed, served


def masked(model, answer, budget, tree=()):
    request = validate(build_request(HELLO, {"thinking_token_budget": budget}), model)
    tokens = [*request.prompt, *answer]
    end = len(tokens)
    sequence = ScheduledSequence(1, request, tokens, end, end - 1, end, False, False, 0)
    proposal = Proposal(sequence, TokenTree.chain(tree, [1] * len(tree)))
    return ThinkingBudget(request, model).apply(proposal)


def allowed(mask):
    return [token for token in range(8 * len(mask)) if mask[token // 8] >> token % 8 & 1]


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "format", [each for each in REASONING_FORMATS if each.names], ids=lambda each: each.names[0]
)
def test_a_thought_that_would_go_on_ends_with_its_budget(format, special):
    tokens = dict.fromkeys(re.findall(r"<[^<>]+>|\[/?THINK\]", format.open + format.close))
    model = served(special=tokens if special else (), reasoning_parser=format.names[0])
    answer, [word] = model.codec.encode(format.open), model.codec.encode("x")
    while len(answer) < 50:
        forced = allowed(next(iter(masked(model, answer, 45).masks), b""))
        answer += forced if len(forced) == 1 else [word]
    choice = parsed(model, answer)
    assert (choice.reasoning_tokens, choice.text) == (45, "xxxxx")
    assert set(choice.reasoning) == {"x"}
    # The same masks come at the nodes of one tree.
    masks = masked(model, answer[:30], 45, answer[30:]).masks
    for length, mask in enumerate(masks, 30):
        assert mask == next(iter(masked(model, answer[:length], 45).masks), b"")


def test_steps_are_free_until_the_budget_is_near_and_once_the_answer_has_begun():
    model = served(added=["<think>", "</think>"], reasoning_parser="qwen3")
    for text, budget, steps in (
        ("<think>x", 999, MAX_STEPS),
        ("<think>x", 9, 6),
        ("<think>x</think>x<think>", 3, MAX_STEPS),
        ("x<think>", 0, MAX_STEPS),
    ):
        proposal = masked(model, model.codec.encode(text), budget)
        assert (proposal.masks, proposal.max_steps) == ((), steps)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking": {"type": "disabled"}}, 0),
        ({"reasoning_effort": "none"}, 0),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}, "thinking_token_budget": 7}, 7),
    ],
)
def test_turning_thinking_off_is_a_budget_of_zero(fields, budget):
    [message] = ChatRequest.model_validate({"messages": HELLO} | fields).to_requests(0)
    assert validate(message, served()).thinking_token_budget == budget


def test_a_spent_budget_opens_no_other_thought():
    model = served(added=["<think>", "</think>"], reasoning_parser="qwen3")
    [mask] = masked(model, model.codec.encode("<think>x</think>\n"), 3).masks
    forbidden = set(range(model.info.vocab_size)) - set(allowed(mask))
    assert forbidden == {model.marker_tokens["<think>"]}
