import httpx
import pytest

from tests.support.http import openai_client
from tests.support.scripted import ANSWER, REMARK, THOUGHT

OSLO = [{"role": "user", "content": "Oslo?"}]
BUDGET = {"type": "enabled", "budget_tokens": 3}
ASK = {
    "model": "",
    "messages": OSLO,
    "tools": [{"type": "function", "function": {"name": "weather"}}],
}


@pytest.fixture(scope="module")
def chats(thinker):
    with openai_client(thinker) as client:
        yield client.chat.completions


def test_reasoning_is_under_vllms_name_and_deepseeks(chats):
    whole = chats.create(**ASK)
    message = whole.choices[0].message
    assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
    assert message.content == REMARK
    assert 2 <= whole.usage.completion_tokens_details.reasoning_tokens <= 4
    deltas = [chunk.choices[0].delta for chunk in chats.create(**ASK, stream=True)]
    # As clients read them: a delta is the one or else the other.
    thoughts = [each.reasoning_content for each in deltas]
    assert "".join(filter(None, thoughts)) == THOUGHT
    assert "".join(d.content for d, t in zip(deltas, thoughts, strict=True) if not t) == REMARK


def test_deepseeks_switch_turns_thinking_off(chats):
    [first, *rest] = chats.create(**ASK, extra_body={"thinking": {"type": "disabled"}}, stream=True)
    assert first.choices[0].delta.reasoning_content is None
    assert "".join(each.choices[0].delta.content for each in (first, *rest)) == ANSWER


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": OSLO, "thinking_token_budget": 3}),
        ("chat/completions", {"messages": OSLO, "thinking": BUDGET}),
        ("messages", {"messages": OSLO, "max_tokens": 99, "thinking": BUDGET}),
        ("responses", {"input": OSLO, "thinking_token_budget": 3}),
    ],
)
def test_each_api_has_a_thinking_budget(thinker, path, body):
    reply = httpx.post(f"{thinker.url}/v1/{path}", json=body, trust_env=False).text
    assert '"Look it"' in reply
    assert THOUGHT not in reply
    assert REMARK in reply


def test_reasoning_can_be_left_out(chats):
    body = ASK | {"extra_body": {"include_reasoning": False}}
    message = chats.create(**body).choices[0].message
    assert (message.reasoning, message.content) == (None, REMARK)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chats.create(**body, stream=True)]
    assert not any(each["reasoning"] for each in deltas)
    assert "".join(each.get("content", "") for each in deltas) == REMARK


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_the_template_gets_reasoning_its_effort_and_how_to_end(chats, prompts, name):
    history = [*OSLO, {"role": "assistant", name: "Hm.", "content": "It is"}]
    body = {"model": "", "messages": history, "reasoning_effort": "low", "max_tokens": 1}
    text = "[effort low][user]Oslo?<eos>[assistant]<think>Hm.</think>It is"
    chats.create(**body, extra_body={"continue_final_message": True})
    assert prompts[-1] == text
    chats.create(**body, extra_body={"add_generation_prompt": False})
    assert prompts[-1] == text + "<eos>"
