"""Chooses a model's formats from its chat templates and the two parser flags."""

import re
from dataclasses import dataclass

from draftwire.errors import StartupError
from draftwire_gateway.formats.reasoning import REASONING_FORMATS, THINK, ReasoningFormat
from draftwire_gateway.formats.tools import HERMES, TOOL_FORMATS, ToolFormat

AUTO, NONE = "auto", "none"


@dataclass(frozen=True)
class Formats:
    reasoning: ReasoningFormat  # <think>, for a model that shows no sign of thinking.
    thinks: bool
    separates_reasoning: bool  # Even for a request that does not ask.
    tools: ToolFormat | None


def check_parser_names(reasoning_parser: str, tool_call_parser: str | None) -> None:
    for flag, name, known in (
        ("--reasoning-parser", reasoning_parser, [(NONE,), *(f.names for f in REASONING_FORMATS)]),
        ("--tool-call-parser", tool_call_parser, [each.names for each in TOOL_FORMATS]),
    ):
        names = [AUTO, *sorted({name for each in known for name in each})]
        if name and name not in names:
            raise StartupError(f"{flag} has no {name!r}; it takes {', '.join(names)}")


def select_formats(
    template: str, reasoning_parser: str = AUTO, tool_call_parser: str | None = None
) -> Formats:
    check_parser_names(reasoning_parser, tool_call_parser)
    named = [each for each in REASONING_FORMATS if reasoning_parser in each.names]
    found = named or [each for each in REASONING_FORMATS if each.signature in template]
    reasoning = found[0] if found else THINK
    # Left in the text, messages' headers would run into their words.
    separates = bool(found and (reasoning_parser != NONE or reasoning.framing))
    tools = _select_tools(template, tool_call_parser)
    return Formats(reasoning, bool(found), separates, tools)


def _select_tools(template: str, name: str | None) -> ToolFormat | None:
    """One name may stand for several generations of a format."""
    named = [each for each in TOOL_FORMATS if name in each.names]
    found = [each for each in named or TOOL_FORMATS if re.search(each.signature, template)]
    # A template that knows nothing of tools has no format of its own, so the prompt teaches one.
    is_plain = template and not re.search(r"""(?<!['"])\btools\b|tool_call""", template)
    return next(iter(found or named), HERMES if is_plain else None)
