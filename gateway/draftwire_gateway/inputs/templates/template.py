"""Renders a history with a chat template, through transformers."""

import json
import operator
import re
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import UndefinedError
from transformers.utils.chat_template_utils import render_jinja_template

from draftwire_gateway.formats.selection import Formats
from draftwire_gateway.formats.tools import HERMES, ToolFormat
from draftwire_gateway.inputs.templates import scans
from draftwire_gateway.inputs.templates.history import Turn, paragraphs
from draftwire_gateway.inputs.templates.placeholders import Placeholders
from draftwire_gateway.inputs.templates.shape import Shape, reshape

Variables = dict[str, Any]

# Each template reads one of these.
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
# This is passed on as the `tools` of the first message, where Phi-4-mini's template reads them.
SYSTEM_TOOLS = "system_message_tools"


@dataclass(frozen=True)
class ChatTemplate:
    """Probes are cached by this, so it has all that they depend on."""

    source: str
    tokens: tuple[tuple[str, str], ...]  # Variables such as `bos_token`.
    formats: Formats
    has_tools: bool  # Many templates take another path for a chat with tools.

    @property
    def tool_format(self) -> ToolFormat:
        return self.formats.tools or HERMES

    def render(self, history: list[Turn], shape: Shape, variables: Variables) -> str:
        format, placeholders = self.tool_format, Placeholders()

        def splice(turn: Turn) -> Turn:
            if not (shape.text_spliced and format.open and turn.content and turn.calls):
                return turn
            first, *rest = turn.calls
            first = first._replace(name=placeholders.add(turn.content) + first.name)
            return replace(turn, content="", calls=(first, *rest))

        turns = list(map(splice, reshape(history, shape, format)))
        opening = rf"{re.escape(format.section[0] or format.open)}(?s:.){{0,16}}?"
        return placeholders.restore(self._render(turns, shape, variables), opening, operator.add)

    def _render(self, turns: list[Turn], shape: Shape, variables: Variables) -> str:
        messages = [self._message(index, turn, shape) for index, turn in enumerate(turns)]
        inputs = {"add_generation_prompt": True, **dict(self.tokens), **variables}
        inputs |= scans.shortened(self.source, turns)
        if tools := inputs.pop(SYSTEM_TOOLS, None):
            messages[0]["tools"] = tools

        def render() -> str:
            return str(render_jinja_template([messages], **inputs)[0][0])

        try:
            return render()
        except UndefinedError:
            _complete_tools(inputs.get("tools") or [])
            return render()

    def _message(self, index: int, turn: Turn, shape: Shape) -> dict[str, Any]:
        content, reasoning = turn.content, turn.reasoning
        if self.formats.reasoning.framing and content and reasoning and turn.calls:
            # gpt-oss's template has one place for what comes before a call, and refuses two.
            content, reasoning = "", paragraphs(reasoning, content)
        calls = []
        for call in turn.calls:
            text = shape.text_arguments and json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": text or call.arguments}
            calls.append({"id": call.id, "type": "function", "function": function})
        optional = {
            **dict.fromkeys(_REASONING_KEYS, reasoning),
            "name": turn.name,
            "tool_call_id": turn.call_id,
            "tool_calls": calls,
            # Mistral's templates list the tools before each user's message that equals the last.
            "index": turn.role == "user" and index,
        }
        is_null = shape.null_content and calls and not content
        role = self.tool_format.result_role if turn.role == "tool" else turn.role
        message = {"role": role, "content": None if is_null else content}
        return message | {key: value for key, value in optional.items() if value}


def _complete_tools(tools: list[dict[str, Any]]) -> None:
    """gpt-oss's and Hermes's templates need keys that a request may leave out."""
    for tool in tools:
        tool["function"].setdefault("description", "")
        parameters = tool["function"].setdefault("parameters", {"type": "object"})
        properties = parameters.setdefault("properties", {})
        for each in properties.values() if isinstance(properties, dict) else ():
            if isinstance(each, dict):
                each.setdefault("description", "")
