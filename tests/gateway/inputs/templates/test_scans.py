"""The templates that scan a history for each of its messages take linear work all the same."""

import pytest
from jinja2.sandbox import SandboxedEnvironment

from draftwire_gateway.inputs.templates import scans, shape
from tests.support.real_templates import real_model, rendered

USER, ANSWER = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}
TEMPLATES = ["gemma4", "gemma4_v10", "gptoss"]


def step(count=1):
    calls = [{"id": f"call{n}", "name": "ls"} for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "."} for call in calls]
    return [{"role": "assistant", "reasoning": "Hm.", "tool_calls": calls}, *results]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "history",
    [lambda n: [USER, *step() * n], lambda n: [USER, ANSWER] * n, lambda n: [USER, *step(n)]],
    ids=["steps", "turns", "parallel calls"],
)
def test_twice_the_history_takes_twice_the_lookups(name, history, monkeypatch):
    model, lookups, counts = real_model(name), [], []
    rendered(model, history(1))  # The first chat probes the template.
    monkeypatch.setattr(shape, "_MOST_CALLS", 8)
    for method in ("getattr", "getitem"):

        def counted(*arguments, look_up=getattr(SandboxedEnvironment, method)):  # noqa: B008
            lookups.append(None)
            return look_up(*arguments)

        monkeypatch.setattr(SandboxedEnvironment, method, counted)
    for size in (32, 64):
        lookups.clear()
        rendered(model, history(size))
        counts.append(len(lookups))
    assert 1.8 < counts[1] / counts[0] < 2.1


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_the_one_that_the_whole_scans_give(name, monkeypatch):
    messages = [*step(), USER, *step(2), ANSWER, ANSWER, USER, *step(), ANSWER, *step(), *step(3)]

    def prompts():
        return [rendered(real_model(name), messages[: end + 1]) for end in range(len(messages))]

    shortened = prompts()
    monkeypatch.setattr(scans, "_rewrite", str)
    assert shortened == prompts()
