"""Checks a chat, and renders it with the chat template."""

import re
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.json_text import read_json_object
from draftwire_gateway.outputs import tool_calls
from draftwire_gateway.tokenizer import TextCodec

MAX_CHAT_MESSAGES = 4096
MAX_TOOLS = 512

# What the renderer itself takes, and so would not pass on to the template.
_RESERVED_VARIABLES = frozenset(
    [
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    ]
)


def encode_chat(
    chat: gateway_pb2.Chat, codec: TextCodec, add_special_tokens: bool = False
) -> list[int]:
    if not codec.chat_template:
        raise InvalidRequest("this model has no chat template; send text or token ids")
    _check_chat(chat)
    if chat.tools and tool_calls.OPEN not in codec.chat_template:
        raise InvalidRequest(f"tools need a chat template that writes {tool_calls.OPEN} tags")
    inputs: dict[str, Any] = codec.template_tokens | _template_inputs(chat)
    try:
        rendered = render_jinja_template(chat_template=codec.chat_template, **inputs)
        rendered[0][0].encode()  # An escape in JSON text can make half a surrogate pair.
    except Exception as error:  # A template is a program, and may raise anything.
        raise InvalidRequest(f"the chat template refused the messages: {error}") from error
    return codec.encode(rendered[0][0], add_special_tokens=add_special_tokens)


def _check_chat(chat: gateway_pb2.Chat) -> None:
    if (count := len(chat.messages)) > MAX_CHAT_MESSAGES:
        raise InvalidRequest(f"a request may have {MAX_CHAT_MESSAGES} chat messages, not {count}")
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise InvalidRequest("a chat needs at least one message, and each message a role")
    if (count := len(chat.tools)) > MAX_TOOLS:
        raise InvalidRequest(f"a request may have {MAX_TOOLS} tools, not {count}")
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools) or not all(re.fullmatch(tool_calls.NAME, n) for n in names):
        raise InvalidRequest("each tool needs a name of its own, of letters, digits, _, . and -")
    if chat.tool_choice not in gateway_pb2.ToolChoice.values():
        raise InvalidRequest(f"there is no tool_choice {chat.tool_choice}")
    if chat.required_tool and chat.required_tool not in names:
        raise InvalidRequest(f"the required tool {chat.required_tool!r} is not among the tools")
    if must_call_tools(chat) and not may_call_tools(chat):
        raise InvalidRequest("tool_choice requires a call, but no tool may be called")


def may_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.tools) and chat.tool_choice != gateway_pb2.TOOL_CHOICE_NONE


def must_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.required_tool) or chat.tool_choice == gateway_pb2.TOOL_CHOICE_REQUIRED


def parameters_of(tool: gateway_pb2.Tool) -> dict[str, Any]:
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return read_json_object(f"the schema of {tool.name}", tool.parameters)


def _template_inputs(chat: gateway_pb2.Chat) -> dict[str, Any]:
    """Keyword arguments of transformers' renderer."""
    variables = read_json_object("template_variables", chat.template_variables or "{}")
    if reserved := _RESERVED_VARIABLES & variables.keys():
        raise InvalidRequest(f"a template variable cannot be named {min(reserved)}")
    return {
        "conversations": [[_message(turn) for turn in chat.messages]],
        "tools": [_tool(tool) for tool in chat.tools] or None,
        "add_generation_prompt": True,
        **variables,
    }


def _tool(tool: gateway_pb2.Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters and parameters_of(tool),
        "strict": tool.strict or "",
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v != ""}}


def _message(turn: gateway_pb2.ChatMessage) -> dict[str, Any]:
    optional = {
        "name": turn.name,
        "tool_call_id": turn.tool_call_id,
        "tool_calls": [_call(call) for call in turn.tool_calls],
    }
    return {"role": turn.role, "content": turn.content} | {k: v for k, v in optional.items() if v}


def _call(call: gateway_pb2.ToolCall) -> dict[str, Any]:
    arguments = read_json_object("the text of a tool call's arguments", call.arguments or "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
