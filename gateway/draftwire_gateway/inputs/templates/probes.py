"""Finds the shape that a template needs, by rendering short histories of marked texts."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from draftwire_gateway.formats.template_variables import THINKING_SWITCHES
from draftwire_gateway.inputs.templates.history import Call, Turn
from draftwire_gateway.inputs.templates.shape import Shape, reshape
from draftwire_gateway.inputs.templates.template import ChatTemplate

_MARK = re.compile(r"mark\d+x")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {"name": "listed", "description": "A tool.", "parameters": _SCHEMA}
THINKING_ON = dict.fromkeys(THINKING_SWITCHES, True)

# A history is written with a letter for each message:
#   s system   u user   a assistant   e an empty answer   t only a thought
#   c a call   b both text and a call   p two parallel calls   r a result
#   f a call and text that follows it
# Each step has histories, and the rewrites to try if the template does not show them all.
_Step = tuple[str, tuple[str, ...]]
_CALL_REWRITES = (
    *("text_arguments", "null_content", "text_arguments null_content", "short_ids", "named_ids"),
    *("calls_as_text", "results_as_text", "text_arguments results_as_text"),
    "calls_as_text results_as_text",
)
_NO_SYSTEM = ("no_system no_late_system no_system_in_loop",)
_CHAT_STEPS: tuple[_Step, ...] = (
    ("uuaau", ("alternates",)),
    ("au", ("user_first",)),
    ("ueu utu", ("no_empty_answers", "no_empty_answers no_bare_thoughts")),
    ("suau", _NO_SYSTEM),
    ("ssu ssuau", ("one_system",)),
    ("suasu susau uas", ("no_late_system no_system_in_loop",)),
)
_TOOL_STEPS: tuple[_Step, ...] = (
    ("ucr ucrcrau", _CALL_REWRITES),
    ("ubrbr", ("text_spliced", "text_before_calls", "calls_as_text")),
    ("uprrcr", ("one_call",)),
    ("ufr ufrfrau", ("text_after_results",)),
    ("ucru", ("answers_results",)),
    ("cru", ("user_first",)),
    ("ur uar uarau", ("stray_results_as_text",)),
    ("sucr", _NO_SYSTEM),
    ("sucrs sucrscr", ("no_system_in_loop",)),
)
# These are for a chat whose last message is not the user's.
_ENDING_STEPS: tuple[_Step, ...] = (("sua", _NO_SYSTEM), ("s sa", ("needs_user",)))


@cache
def find_shape(template: ChatTemplate, has_calls: bool, ends_with_user: bool) -> Shape:
    """Each step takes the first rewrite that shows the most, so none is made without need."""
    shape = Shape()
    steps = _CHAT_STEPS + _TOOL_STEPS * has_calls + _ENDING_STEPS * (not ends_with_user)
    for histories, rewrites in steps:
        best, fewest = shape, _count_faults(template, shape, histories)
        for rewrite in rewrites:
            if fewest and not ("calls_as_text" in rewrite and _writes_calls(template, best)):
                other = replace(shape, **dict.fromkeys(rewrite.split(), True))
                if (faults := _count_faults(template, other, histories)) < fewest:
                    best, fewest = other, faults
        shape = best
    if len({probe(template, x, shape).partition("mark0x")[0] for x in ("uau", "uasu")}) > 1:
        # OLMo 3's and Apriel's drop their default system prompt once a system message comes.
        shape = replace(shape, no_late_system=True, no_system_in_loop=True)
    if has_calls and not _goes_on_after_system(template, shape):
        shape = replace(shape, no_system_in_loop=True)
    if has_calls and not shape.calls_as_text and not _heads_text_after_calls(template, shape):
        shape = replace(shape, text_after_results=True)
    return shape


def probe(
    template: ChatTemplate, turns: list[Turn] | str, shape: Shape, /, **variables: Any
) -> str:
    """Takes a history or its letters. The text is empty if the template refuses."""
    turns = marked_history(turns) if isinstance(turns, str) else turns
    tools = [{"type": "function", "function": TOOL}] if template.has_tools else None
    try:
        return template.render(turns, shape, {"tools": tools} | variables)
    except Exception:  # A template is a program, and may raise anything.
        return ""


def marked_history(letters: str) -> list[Turn]:
    """The text of message N is markNx, and an assistant's thought there is thoughtNx."""
    turns: list[Turn] = []
    waiting: list[Call] = []
    for index, letter in enumerate(letters):
        text, thought = f"mark{index}x", "" if letter == "e" else f"thought{index}x"
        if letter == "r":
            call = waiting.pop(0) if waiting else Call("", "", {})
            turns.append(Turn("tool", text, call_id=call.id, function=call.name))
        elif letter in "su":
            turns.append(Turn("system" if letter == "s" else "user", text))
        else:
            waiting = [
                Call(
                    f"call_{index}{n}",
                    "called",
                    {"key": f"mark{index}0{n}x"},
                    text * (letter == "f"),
                )
                for n in range({"c": 1, "f": 1, "b": 1, "p": 2}.get(letter, 0))
            ]
            content = text if letter in "ab" else ""
            turns.append(Turn("assistant", content, thought, tuple(waiting)))
    return turns


def _writes_calls(template: ChatTemplate, shape: Shape) -> bool:
    """A template's own way of writing a call is the one that its model was trained on."""
    return "called" in probe(template, "uc", replace(shape, calls_as_text=False))


def _count_faults(template: ChatTemplate, shape: Shape, histories: str) -> int:
    faults = 0
    for turns in map(marked_history, histories.split()):
        text, given = probe(template, turns, shape), reshape(turns, shape, template.tool_format)
        shown, wanted = _MARK.findall(text), _MARK.findall(str(given))
        if turns[0].role == "system" and shown.count("mark0x") == 1:
            # Mistral's older templates put the system prompt in the last user's message.
            shown = ["mark0x", *(mark for mark in shown if mark != "mark0x")]
        faults += (shown != wanted) + abs(len(shown) - len(wanted))
        # Apriel's lists the tools in each system message, and Mistral's only before a user's.
        faults += text.count("A tool.") != template.has_tools
        if any(turn.calls for turn in turns):
            faults += "called" not in text or "{'key': 'mark" in text
    return faults


def _goes_on_after_system(template: ChatTemplate, shape: Shape) -> bool:
    """Whether a system message in a loop leaves its thoughts, and the prompt for an answer."""
    plain, noted = (probe(template, letters, shape, **THINKING_ON) for letters in ("ucr", "ucrs"))
    unprompted = probe(template, "ucrs", shape, **THINKING_ON, add_generation_prompt=False)
    return noted != unprompted and ("thought1x" in noted or "thought1x" not in plain)


def _heads_text_after_calls(template: ChatTemplate, shape: Shape) -> bool:
    """From V3.1 on, DeepSeek's templates give no header to a message that follows a call."""
    unprompted = probe(template, "u", shape, add_generation_prompt=False)
    header = re.search("<[^<>]+>", probe(template, "u", shape).removeprefix(unprompted))
    plain, with_texts = (probe(template, letters, shape) for letters in ("ucrcr", "ufrfr"))
    return not header or with_texts.count(header[0]) >= plain.count(header[0]) + 2


def shows_role(template: ChatTemplate, shape: Shape, role: str) -> bool:
    """For a role other than the four that all APIs have."""
    text = probe(template, [*marked_history("ua"), Turn(role, "mark2x")], shape)
    return "mark2x" in text or not text  # A template that refuses will say why itself.
