"""Turns a reasoning effort into the variables that a template has for it."""

import re
from functools import cache

from draftwire.lookup import common_length
from draftwire_gateway.inputs.templates.probes import THINKING_ON, probe
from draftwire_gateway.inputs.templates.shape import Shape
from draftwire_gateway.inputs.templates.template import ChatTemplate, Variables

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_NO_LEVEL = "no_such_level"


def effort_variables(template: ChatTemplate, effort: str) -> Variables:
    """Takes the nearest level, and the higher of two. Any other word is the template's to judge."""
    levels = _find_levels(template)
    if effort not in _LEVELS or not levels:
        return {"reasoning_effort": effort}
    asked = _LEVELS.index(effort)
    # A request for a little thought must not turn it off.
    choices = [index for index in levels if index or not asked] or [0]
    return levels[min(choices, key=lambda index: (abs(index - asked), -index))]


@cache
def thinking_instruction(template: ChatTemplate) -> str:
    """What Granite's template says to start a thought, but only in its own system prompt."""

    def render(letters: str, is_on: bool) -> str:
        return probe(template, letters, Shape(), **dict.fromkeys(THINKING_ON, is_on))

    on, off = render("u", True), render("u", False)
    if not (on and off) or render("su", True) != render("su", False):
        return ""
    start = common_length(on, off)
    end = common_length(on[start:][::-1], off[start:][::-1])
    return on[start : len(on) - end].strip()


@cache
def _find_levels(template: ChatTemplate) -> dict[int, Variables]:
    def render(variables: Variables) -> str:
        return probe(template, "u", Shape(), **THINKING_ON | variables)

    default = render({})
    found: dict[str, Variables] = {}
    for name in _NAMES:
        unknown = render({name: _NO_LEVEL})
        for level in _LEVELS:
            text = render({name: level})
            if _NO_LEVEL in unknown:  # It prints any word, as gpt-oss's does, which knows three.
                has_level = level in ("low", "medium", "high")
            else:
                # A template that ignores unknown words still names its default.
                is_named = re.search(rf"{name}\b.*['\"]{level}['\"]", template.source)
                has_level = bool(text and (text != unknown or is_named))
            if has_level:
                found[level] = {name: level}
    for level in _LEVELS:  # Nemotron's have a switch such as `low_effort`.
        if render(switch := {f"{level}_effort": True}) != default:
            found[level] = switch
    if found and default not in map(render, found.values()):
        # The default has no name. It is the usual level, unless another word has taken that.
        found.setdefault("medium" if "high" in found else "high", {})
    return {_LEVELS.index(level): variables for level, variables in found.items()}
