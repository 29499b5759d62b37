"""Decides how a chat's answer is parsed, and where its thought may stand."""

import json
from collections.abc import Sequence
from dataclasses import replace

from draftwire.v1 import gateway_pb2
from draftwire_gateway.formats.reasoning import ReasoningFormat
from draftwire_gateway.formats.selection import Formats
from draftwire_gateway.formats.tools import INPUT_SCHEMA
from draftwire_gateway.inputs import chat as chats
from draftwire_gateway.inputs.grammar import has_structure
from draftwire_gateway.inputs.prefill import prefill_of
from draftwire_gateway.request import Parsing, Thought
from draftwire_gateway.served_model import ServedModel

# Enough for any marker and the white space after it, at one byte a token.
_PROMPT_TAIL_TOKENS = 48
_INPUT = json.dumps(INPUT_SCHEMA)


def plan_parsing(
    message: gateway_pb2.GenerateRequest, model: ServedModel, prompt: Sequence[int]
) -> Parsing | None:
    """None if all of the answer is text."""
    chat, formats = message.chat, model.formats
    separates = _separates(chat, formats)
    may_call, has_budget = chats.may_call_tools(chat), chats.thinking_token_budget(chat) is not None
    if not message.HasField("chat") or not (separates or may_call or has_budget):
        return None
    reasoning, tools = formats.reasoning, chats.tool_format(model) if may_call else None
    thought = _thought(chat, reasoning, model.codec.decode(prompt[-_PROMPT_TAIL_TOKENS:]))
    if not formats.thinks and thought is Thought.POSSIBLE:
        thought = Thought.OVER
    if not separates and (has_structure(message) or chats.must_call_tools(chat)):
        thought = Thought.OVER  # All of the text has to match, so none of it can be a thought.

    literals = "\0".join(reasoning.literals + (tools.literals if tools else ()))
    special = model.codec.special_tokens
    markers = {token: text for text, token in model.marker_tokens.items() if token in special}
    skips = message.skip_special_tokens or not message.HasField("skip_special_tokens")
    parsing = Parsing(
        reasoning=reasoning,
        thought=thought,
        separates=separates,
        tool_format=tools,
        tools={
            tool.name: _INPUT if tool.input_grammar else tool.parameters.removeprefix("\ufeff")
            for tool in chat.tools
        },
        single_tool_call=chat.single_tool_call,
        streams_calls=chat.stream_tool_calls,
        marker_tokens={token: text for token, text in markers.items() if text in literals},
        skipped_markers=tuple(
            text for text in markers.values() if skips and text in reasoning.open + reasoning.close
        ),
    )
    return replace(parsing, prefill=prefill_of(message, model, prompt, parsing))


def _separates(chat: gateway_pb2.Chat, formats: Formats) -> bool:
    if chat.keep_reasoning_in_text and not formats.reasoning.framing:
        return False
    return formats.separates_reasoning or chat.separate_reasoning


def _thought(chat: gateway_pb2.Chat, format: ReasoningFormat, prompt_tail: str) -> Thought:
    """Looks only at the assistant's turn, since a user may write the tags too."""
    if chat.continue_final_message and chat.messages:
        text = chat.messages[-1].content
        if chats.continues_reasoning(chat) or text.rfind(format.open) > text.rfind(format.close):
            return Thought.OPEN
        if text:
            return Thought.OVER
    if prompt_tail.rstrip().endswith(format.open):
        return Thought.OPEN
    ends = (format.close, format.answer_header or format.close)
    return Thought.OVER if prompt_tail.rstrip().endswith(ends) else Thought.POSSIBLE
