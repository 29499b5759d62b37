"""Shows the model its tools and its answer's schema, where the template would not."""

import json
from dataclasses import replace
from functools import cache
from typing import Any

from draftwire_gateway.formats.call_text import call_text
from draftwire_gateway.formats.tools import ToolFormat
from draftwire_gateway.inputs.templates.history import Turn, paragraphs
from draftwire_gateway.inputs.templates.probes import TOOL, probe
from draftwire_gateway.inputs.templates.shape import Shape
from draftwire_gateway.inputs.templates.template import SYSTEM_TOOLS, ChatTemplate, Variables


def show_tools(
    template: ChatTemplate, format: ToolFormat, history: list[Turn], tools: list[dict[str, Any]]
) -> tuple[list[Turn], Variables]:
    functions = [tool["function"] for tool in tools]
    example = f"Write a call like this:\n{call_text(format, [('NAME', {'KEY': 'VALUE'})])}"
    variables: Variables = {"tools": tools}
    match _tools_variable(template):
        case "tools":
            pass
        case "xml_tools":
            variables["xml_tools"] = functions
        case None:
            listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in functions)
            history = instruct(history, before=f"You can call these tools:\n{listing}\n\n{example}")
        case _:
            variables[SYSTEM_TOOLS] = json.dumps(functions, ensure_ascii=False)
            start = [] if history[0].role == "system" else [Turn("system")]
            history = instruct([*start, *history], after=example)
    return history, variables


def show_schema(history: list[Turn], schema: dict[str, Any]) -> list[Turn]:
    """A model that starts prose which the grammar forbids would otherwise call a tool instead."""
    text = (
        "When you need no further tool call, give your final answer as JSON alone, "
        f"matching this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    )
    return instruct(history, after=text)


def instruct(history: list[Turn], *, before: str = "", after: str = "") -> list[Turn]:
    """Adds to the first message, since a new system message would displace the template's own."""
    first, *rest = history if history[0].role in ("system", "user") else [Turn("system"), *history]
    return [replace(first, content=paragraphs(before, first.content, after)), *rest]


@cache
def _tools_variable(template: ChatTemplate) -> str | None:
    def render(**variables: Any) -> str:
        return probe(template, "su", Shape(), **{"tools": None} | variables)

    tools = [{"type": "function", "function": TOOL}]
    ways = {"tools": tools, "xml_tools": [TOOL], SYSTEM_TOOLS: json.dumps([TOOL])}
    return next((name for name, value in ways.items() if render(**{name: value}) != render()), None)
