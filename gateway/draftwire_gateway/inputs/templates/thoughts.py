"""Shows the thoughts of earlier turns, which most templates drop, to a request that asks.

Where a template has no switch for that, each thought passes through it as a placeholder in the
message's text, and then takes that placeholder's place.
"""

import re
import secrets
from dataclasses import replace
from functools import cache

from draftwire_gateway.formats.reasoning import ReasoningFormat
from draftwire_gateway.inputs.templates.history import Turn, paragraphs
from draftwire_gateway.inputs.templates.placeholders import Placeholders
from draftwire_gateway.inputs.templates.probes import THINKING_ON, marked_history, probe
from draftwire_gateway.inputs.templates.shape import Shape
from draftwire_gateway.inputs.templates.template import ChatTemplate, Variables

_VARIABLE = re.compile(r"\b\w*(?:think|reason|thought)\w*\b")


class QuotedMarkers:
    """Templates cut an answer at a thought's marker, even where the thought was sent apart and the
    answer only quotes the marker."""

    def __init__(self, format: ReasoningFormat) -> None:
        self._open = format.open
        self._keys = {marker: secrets.token_hex(8) for marker in (format.open, format.close)}

    def hide(self, turn: Turn) -> Turn:
        text = turn.content
        if turn.role != "assistant" or not turn.reasoning or text.lstrip().startswith(self._open):
            return turn
        for marker, key in self._keys.items():
            text = text.replace(marker, key)
        return replace(turn, content=text)

    def restore(self, prompt: str) -> str:
        for marker, key in self._keys.items():
            prompt = prompt.replace(key, marker)
        return prompt


def switch_variables(template: ChatTemplate, shape: Shape, keeps: bool) -> Variables:
    """`preserve_thinking`, under the template's own name for it."""
    return {name: value == keeps for name, value in _find_switch(template, shape).items()}


def needs_placeholders(template: ChatTemplate, shape: Shape, variables: Variables) -> bool:
    """It takes the request's variables, since some templates show no thought with thinking off."""
    return template.formats.thinks and _count_kept(template, shape, variables) < 3


@cache
def takes_thoughts_inline(template: ChatTemplate, shape: Shape) -> bool:
    """Whether the template shows a thought only if it is in the message's text, as SmolLM3's does.
    Without the thought that led to a call, SmolLM3 answers the result with nonsense."""
    format, (user, answer, later) = template.formats.reasoning, marked_history("uau")
    inline = Turn("assistant", format.open + answer.reasoning + format.close + answer.content)
    return (
        template.formats.thinks
        and answer.reasoning in probe(template, [user, inline, later], shape, THINKING_ON)
        and "thought1x" not in probe(template, marked_history("ucr"), shape, THINKING_ON)
    )


def with_loop_thoughts(history: list[Turn]) -> list[Turn]:
    """Keeps the thoughts of the calls since the user last spoke. Empty if there are none."""
    users = (i for i, turn in enumerate(history) if turn.role == "user" and not turn.is_note)
    start = max(users, default=0)
    if not any(turn.calls and turn.reasoning for turn in history[start:]):
        return []
    return [replace(turn, reasoning="") for turn in history[:start]] + history[start:]


def render_with_thoughts(
    template: ChatTemplate, shape: Shape, history: list[Turn], variables: Variables
) -> str:
    format, placeholders = template.formats.reasoning, Placeholders()

    def hide(turn: Turn) -> list[Turn]:
        if format.framing and turn.calls:  # gpt-oss's text before a call is a thought too.
            turn = replace(turn, content="", reasoning=paragraphs(turn.reasoning, turn.content))
        if turn.role != "assistant" or not turn.reasoning:
            return [turn]
        placeholder, turn = placeholders.add(turn.reasoning.strip()), replace(turn, reasoning="")
        if format.framing:  # There a thought is a message of its own.
            return [Turn("assistant", placeholder), turn]
        return [replace(turn, content=placeholder + turn.content)]

    end = len(history) - bool(variables.get("continue_final_message"))
    hidden = [each for turn in history[:end] for each in hide(turn)] + history[end:]
    prompt = template.render(hidden, shape, variables)
    before, after = _find_markers(template, shape)
    # The template may have written an empty thought for the message, or an answer's header.
    replaced = rf"(?:{re.escape(format.open)}\s*)?(?:{re.escape(format.close)}\s*)?"
    if format.framing:
        replaced, after = re.escape(format.answer_header), ""
    return placeholders.restore(prompt, replaced, lambda thought, _: before + thought + after)


def _count_kept(template: ChatTemplate, shape: Shape, variables: Variables) -> int:
    text = probe(template, marked_history("ucrbrau"), shape, variables)
    return len(set(re.findall(r"thought\dx", text)))


@cache
def _find_switch(template: ChatTemplate, shape: Shape) -> dict[str, bool]:
    """The variable, and the value of it that keeps more thoughts than the other."""
    for name in sorted(set(_VARIABLE.findall(template.source)) - THINKING_ON.keys()):
        on, off = (_count_kept(template, shape, THINKING_ON | {name: x}) for x in (True, False))
        in_loop = (
            probe(template, marked_history("ucr"), shape, THINKING_ON | {name: x})
            for x in (True, False)
        )
        if on != off and all(in_loop):
            return {name: on > off}
    return {}


@cache
def _find_markers(template: ChatTemplate, shape: Shape) -> tuple[str, str]:
    """A thought's two markers, with the white space that the template gives them."""
    format = template.formats.reasoning
    text = probe(template, marked_history("ubr"), shape, THINKING_ON)
    pattern = rf"({re.escape(format.open)}\s*)thought1x(\s*{re.escape(format.close)}\s*)"
    if match := re.search(pattern, text):
        return match[1], match[2]
    space = "" if format.framing else "\n"
    return format.open + space, space + format.close + space
