"""Shows the thoughts that a template would drop.

Each passes through the template as a placeholder in its message's text, and then takes that
placeholder's place.
"""

import re
import secrets
from dataclasses import replace
from functools import cache

from draftwire_gateway.formats.template_variables import KEEP_THOUGHTS
from draftwire_gateway.inputs.templates.history import Turn, paragraphs
from draftwire_gateway.inputs.templates.placeholders import Placeholders
from draftwire_gateway.inputs.templates.probes import THINKING_ON, marked_history, probe
from draftwire_gateway.inputs.templates.shape import Shape
from draftwire_gateway.inputs.templates.template import ChatTemplate, Variables

_VARIABLE = re.compile(r"\b\w*(?:think|reason|thought)\w*\b")


def render(template: ChatTemplate, shape: Shape, history: list[Turn], variables: Variables) -> str:
    format, placeholders, wedge = template.formats.reasoning, Placeholders(), secrets.token_hex(8)
    first = _first_spliced(template, shape, history, variables)
    end = len(history) - (variables.get("continue_final_message") == "reasoning_content")

    def hide(index: int, turn: Turn) -> list[Turn]:
        is_spliced = first <= index < end
        if is_spliced and format.framing and turn.calls:  # gpt-oss's text there is a thought too.
            turn = replace(turn, content="", reasoning=paragraphs(turn.reasoning, turn.content))
        if turn.role != "assistant" or not turn.reasoning:
            return [turn]
        text = turn.content
        if not text.lstrip().startswith(format.open):
            # Templates cut an answer at a marker that it only quotes, so we break those up.
            for marker in (format.open, format.close):
                text = text.replace(marker, marker[0] + wedge + marker[1:])
        if not is_spliced:
            return [replace(turn, content=text)]
        placeholder = placeholders.add(turn.reasoning.strip())
        if format.framing:  # There a thought is a message of its own.
            return [Turn("assistant", placeholder), replace(turn, reasoning="", content=text)]
        return [replace(turn, reasoning="", content=placeholder + text)]

    hidden = [each for index, turn in enumerate(history) for each in hide(index, turn)]
    prompt = template.render(hidden, shape, variables)
    before, after = _find_markers(template, shape)
    # The template may have written an empty thought for the message, or an answer's header.
    replaced = rf"(?:{re.escape(format.open)}\s*)?(?:{re.escape(format.close)}\s*)?"
    if format.framing:
        replaced, after = re.escape(format.answer_header), ""
    prompt = placeholders.restore(prompt, replaced, lambda thought, _: before + thought + after)
    return prompt.replace(wedge, "")


def switch_variables(template: ChatTemplate, shape: Shape, keeps: bool) -> Variables:
    """`preserve_thinking`, under the template's own name for it."""
    return {name: value == keeps for name, value in _find_switch(template, shape).items()}


def _first_spliced(
    template: ChatTemplate, shape: Shape, history: list[Turn], variables: Variables
) -> int:
    """The first turn whose thought has to be shown, if the template would not show it."""
    if template.formats.thinks:
        # This depends on the variables, since some templates show no thought with thinking off.
        if variables.get(KEEP_THOUGHTS) and _count_kept(template, shape, variables) < 3:
            return 0
        if _takes_thoughts_inline(template, shape):
            users = (
                i for i, turn in enumerate(history) if turn.role == "user" and not turn.is_note
            )
            return max(users, default=0)
    return len(history)


@cache
def _takes_thoughts_inline(template: ChatTemplate, shape: Shape) -> bool:
    """Whether the template shows a thought only if it is in the message's text, as SmolLM3's does.
    Without the thought that led to a call, SmolLM3 answers the result with nonsense."""
    format, (user, answer, later) = template.formats.reasoning, marked_history("uau")
    inline = Turn("assistant", format.open + answer.reasoning + format.close + answer.content)
    shows_inline = "thought1x" in probe(template, [user, inline, later], shape, **THINKING_ON)
    return shows_inline and "thought1x" not in probe(template, "ucr", shape, **THINKING_ON)


def _count_kept(template: ChatTemplate, shape: Shape, variables: Variables) -> int:
    text = probe(template, "ucrbrau", shape, **variables)
    return len(set(re.findall(r"thought\dx", text)))


@cache
def _find_switch(template: ChatTemplate, shape: Shape) -> dict[str, bool]:
    """The variable, and the value of it that keeps more thoughts than the other."""
    for name in sorted(set(_VARIABLE.findall(template.source)) - THINKING_ON.keys()):
        both = [THINKING_ON | {name: value} for value in (True, False)]
        on, off = (_count_kept(template, shape, each) for each in both)
        if on != off and all(probe(template, "ucr", shape, **each) for each in both):
            return {name: on > off}
    return {}


@cache
def _find_markers(template: ChatTemplate, shape: Shape) -> tuple[str, str]:
    """A thought's two markers, with the white space that the template gives them."""
    format = template.formats.reasoning
    text = probe(template, "ubr", shape, **THINKING_ON)
    pattern = rf"({re.escape(format.open)}\s*)thought1x(\s*{re.escape(format.close)}\s*)"
    if match := re.search(pattern, text):
        return match[1], match[2]
    space = "" if format.framing else "\n"
    return format.open + space, space + format.close + space
