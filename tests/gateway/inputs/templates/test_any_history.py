"""Random histories through real chat templates: nothing is lost, doubled, moved or misbound."""

import json
import random
import re
from itertools import count

import pytest

from draftwire_gateway.inputs.chat import render_chat
from tests.support.histories import APIS
from tests.support.real_templates import real_model

# One for each way of showing a history, among the families that draftwire runs.
TEMPLATES = [
    *("deepseek_r1_distill", "deepseekv3", "deepseekv3_v3", "deepseekv3_v6"),
    *("deepseekv4_1_flash", "gemma", "gemma3", "gemma4", "gemma4_v3", "gemma4_v10", "glm4moe"),
    *("glm4_7", "glm5_1", "glm5_3", "gptoss", "llama3", "llama3_1", "llama3_2", "mistral"),
    *("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", "mistral_large_4"),
    *("nemotron_3_super", "olmo3_think", "phi3", "phi4", "phi4_mini", "phi4_mini_reasoning"),
    *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_6", "qwen3_8", "smollm2"),
    "smollm3",
]
# Mistral's templates up to Small 3.2 move this to the last user's message, and change nothing else.
MOVED = re.compile(r"\[AVAILABLE_TOOLS\].*?\[/AVAILABLE_TOOLS\]")
NO_RESULT = "This call has returned no result."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"name": name, "description": "A tool.", "parameters": SCHEMA} for name in ("cat", "ls")]
MARK = re.compile(r"(?:text|said|after|call|result|thought)\d+z")


class Run:
    """An agent's requests, each of which extends the one before."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), count()
        self.messages, self.marks, self.requests = [], [], []
        self.loop_start = 0  # In `marks`.
        self.missing, self.late = [], []  # The marks of results that never came, and their ids.
        for _ in range(self.random.randrange(3)):
            self.say("system")
        if self.random.random() < 0.15:  # The client has cut the start of its history.
            self.say("tool", tool_call_id="cut")
        if self.random.random() < 0.15:
            self.step()
        for _ in range(2):
            self.ask()
            for _ in range(self.random.randrange(3)):
                self.step()
            self.answer()
        self.ask()

    def mark(self, kind, number=None):
        self.marks.append(f"{kind}{next(self.numbers) if number is None else number}z")
        return self.marks[-1]

    def say(self, role, wrapper="{}", **fields):
        self.messages.append({"role": role, "content": wrapper.format(self.mark("text"))} | fields)

    def ask(self):
        for role in self.random.choice(["u", "u", "uu", "su", "us", "du"]):
            self.say({"u": "user", "s": "system", "d": "developer"}[role])
        self.loop_start = len(self.marks)
        self.send()

    def answer(self):
        for _ in range(self.random.choice([0, 1, 1, 1, 2])):  # With none, the user interrupts.
            thought = self.mark("thought")
            text = self.mark("text") if self.random.random() < 0.9 else ""
            self.messages.append({"role": "assistant", "reasoning": thought, "content": text})

    def step(self):
        thought = self.mark("thought") if self.random.random() < 0.8 else ""
        text = self.mark("said") if self.random.random() < 0.5 else ""
        numbers = [next(self.numbers) for _ in range(self.random.choice([1, 1, 2, 3]))]
        # An id may be unique, used again in each step, the same for all calls, or missing.
        style = self.random.choice(["toolu_{0}", "toolu_{0}", "call_{1}", "same", ""])
        ids = {n: style.format(n, place) for place, n in enumerate(numbers)}
        self.messages.append({"role": "assistant", "reasoning": thought, "content": text})
        for n in numbers:
            arguments = json.dumps({"path": self.mark("call", n)})
            call = {"id": ids[n], "name": self.random.choice(TOOLS)["name"], "arguments": arguments}
            self.messages[-1].setdefault("tool_calls", []).append(call)
            if self.random.random() < 0.2:
                self.messages.append({"role": "assistant", "content": self.mark("after")})
            elif n != numbers[-1] and self.random.random() < 0.3:
                self.messages.append({"role": "assistant"})
        results = [
            {"role": "tool", "tool_call_id": ids[n], "content": self.mark("result", n)}
            for n in numbers
        ]
        late, self.late = self.late, []
        if "{" in style:
            self.random.shuffle(results)
            if len(results) > 1 and self.random.random() < 0.3:
                lost = results.pop()
                self.missing = sorted([*self.missing, lost["content"]], key=self.marks.index)
                self.late = [lost["tool_call_id"]] * ("toolu" in style)
        start = len(self.messages)
        for kind in self.random.choice(["", "", "s", "r", "sr", "rs", "ss", "e"]):
            if kind == "e":
                self.messages.append({"role": "user", "content": ""})
            elif kind == "s":
                self.say("system")
            else:
                self.say("user", "<system-reminder>\n{}\n</system-reminder>")
        for call_id in late:
            self.say("tool", tool_call_id=call_id)
        for result in results:  # Notes come before, between and after the results.
            start = self.random.randint(start, len(self.messages))
            self.messages.insert(start, result)
            start += 1
        if self.loop_start:
            self.send()

    def send(self):
        self.requests.append((list(self.messages), list(self.marks), self.loop_start))


def of_kinds(marks, *kinds):
    return [mark for mark in marks if mark.startswith(kinds)]


def check_run(model, seed, api="grpc"):
    run, keeps_all = Run(seed), bool(seed % 2)
    variables = {"enable_thinking": True, "thinking": True}
    variables |= {"preserve_thinking": True} if keeps_all else {}

    def render(messages):
        prompt = render_chat(APIS[api](messages, TOOLS, variables), model)
        assert prompt.count("A tool.") == len(TOOLS)
        for mark in run.missing:
            prompt = prompt.replace(NO_RESULT, mark, 1)
        # Some templates give an empty thought only to the messages of the last loop.
        return re.sub(r"(<think>\s*)?</think>\s*", "", MOVED.sub("", prompt))

    call = {"id": "a", "name": "ls", "arguments": "{}"}
    one_step = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "reasoning": "thought0z", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "b"},
    ]
    shows_thoughts = "thought0z" in render(one_step)
    earlier, earlier_start = "", None
    for messages, marks, loop_start in run.requests:
        prompt = render(messages)
        shown = MARK.findall(prompt)
        assert len(shown) == len(set(shown))
        # A template may put each result straight after its call, or all after the last one.
        for kinds in (("text", "call"), ("text", "result")):
            assert of_kinds(shown, *kinds) == of_kinds(marks, *kinds)
        if not model.formats.reasoning.framing:  # gpt-oss drops the text before an earlier call.
            assert of_kinds(shown, "after", "call") == of_kinds(marks, "after", "call")
        for call in of_kinds(marks, "call"):
            assert shown.index(call) < shown.index(call.replace("call", "result"))

        start = 0 if keeps_all else loop_start
        # gpt-oss's text before a call is a thought, which it drops with the others.
        wanted = set(of_kinds(marks[start if model.formats.reasoning.framing else 0 :], "said"))
        if shows_thoughts or (keeps_all and model.formats.thinks):
            wanted |= set(of_kinds(marks[start:], "thought"))
        for kinds in (("text", "call"), ("text", "result")):
            placed = wanted | set(of_kinds(marks, *kinds))
            assert [x for x in shown if x in placed] == [x for x in marks if x in placed]

        # The APIs with blocks join a loop's last reminder to a question that interrupts the loop.
        if loop_start == earlier_start or (keeps_all and api in ("grpc", "chat")):
            assert prompt.startswith(earlier)
        earlier, earlier_start = prompt[: prompt.rindex(shown[-1])], loop_start


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_part_is_shown_once_and_in_place_and_a_step_only_adds_to_the_prompt(name):
    for seed in range(8):
        check_run(real_model(name), seed)


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_6"])
def test_each_http_api_holds_the_history_too(name, api):
    for seed in range(8):
        check_run(real_model(name), seed, api)
