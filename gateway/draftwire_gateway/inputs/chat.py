"""Checks a chat, and renders it with the chat template."""

import json
import re
from copy import deepcopy
from typing import Any

from jinja2 import UndefinedError
from transformers.utils.chat_template_utils import render_jinja_template

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import INPUT_SCHEMA, NAME, ToolFormat
from draftwire_gateway.inputs.json_text import read_json_object
from draftwire_gateway.served_model import ServedModel

MAX_CHAT_MESSAGES = 4096
MAX_TOOLS = 512

# Each template reads one of these.
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")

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
    chat: gateway_pb2.Chat, model: ServedModel, add_special_tokens: bool = False
) -> list[int]:
    codec = model.codec
    if not codec.chat_template:
        raise InvalidRequest("this model has no chat template; send text or token ids")
    _check_chat(chat)
    format = tool_format(model) if chat.tools else None
    template = codec.tool_use_template if chat.tools else codec.chat_template
    inputs: dict[str, Any] = codec.template_tokens | _template_inputs(chat)
    messages = [_message(part, model) for turn in chat.messages for part in _parts(turn, model)]
    if format and not re.search(r"\btools\b", template):
        _describe_tools(messages, inputs["tools"], format)
    try:
        text = _render(template, messages, inputs)
        text.encode()  # An escape in JSON text can make half a surrogate pair.
    except Exception as error:  # A template is a program, and may raise anything.
        cause = str(error).partition("\nRendered chat:")[0]
        raise InvalidRequest(f"the chat template refused the messages: {cause}") from error
    return codec.encode(text, add_special_tokens=add_special_tokens)


def tool_format(model: ServedModel) -> ToolFormat:
    if not model.formats.tools:
        raise InvalidRequest(
            "tools need a chat template that writes calls in a known format, such as <tool_call> "
            "tags; the gateway's --tool-call-parser names one"
        )
    return model.formats.tools


def continues_reasoning(chat: gateway_pb2.Chat) -> bool:
    last = chat.messages[-1]
    return chat.continue_final_message and bool(last.reasoning) and not last.content


def thinking_token_budget(chat: gateway_pb2.Chat) -> int | None:
    """An effort of none is a budget of zero, since some templates open a thought regardless."""
    if chat.reasoning_effort == "none" and not _template_inputs(chat)["enable_thinking"]:
        return 0
    return chat.thinking_token_budget if chat.HasField("thinking_token_budget") else None


def _describe_tools(
    messages: list[dict[str, Any]], tools: list[dict[str, Any]], format: ToolFormat
) -> None:
    """For a template that leaves them out. Not every template takes a new system message."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    text = f"You can call these tools:\n{listing}\n\nWrite a call like this:\n{format.example}"
    messages[0]["content"] = f"{text}\n\n{messages[0]['content'] or ''}"


def _render(template: str, messages: list[dict[str, Any]], inputs: dict[str, Any]) -> str:
    def render() -> str:
        rendered = render_jinja_template(conversations=[messages], chat_template=template, **inputs)
        return str(rendered[0][0])

    try:
        return render()
    except TypeError:  # DeepSeek's templates take arguments only as text.
        for function in (c["function"] for each in messages for c in each.get("tool_calls", ())):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    except UndefinedError:  # gpt-oss's and Hermes's need keys that a request may leave out.
        for tool in inputs["tools"] or ():
            tool["function"].setdefault("description", "")
            parameters = tool["function"].setdefault("parameters", {"type": "object"})
            properties = parameters.setdefault("properties", {})
            for each in properties.values() if isinstance(properties, dict) else ():
                if isinstance(each, dict):
                    each.setdefault("description", "")
    return render()


def _check_chat(chat: gateway_pb2.Chat) -> None:
    if (count := len(chat.messages)) > MAX_CHAT_MESSAGES:
        raise InvalidRequest(f"a request may have {MAX_CHAT_MESSAGES} chat messages, not {count}")
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise InvalidRequest("a chat needs at least one message, and each message a role")
    if (count := len(chat.tools)) > MAX_TOOLS:
        raise InvalidRequest(f"a request may have {MAX_TOOLS} tools, not {count}")
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools) or not all(re.fullmatch(NAME, n) for n in names):
        raise InvalidRequest("each tool needs a name of its own, of letters, digits, _, . and -")
    if any(tool.input_grammar and tool.parameters for tool in chat.tools):
        raise InvalidRequest("a tool has parameters or an input_grammar, and not both")
    if chat.tool_choice not in gateway_pb2.ToolChoice.values():
        raise InvalidRequest(f"there is no tool_choice {chat.tool_choice}")
    if chat.required_tool and chat.required_tool not in names:
        raise InvalidRequest(f"the required tool {chat.required_tool!r} is not among the tools")
    if must_call_tools(chat) and not may_call_tools(chat):
        raise InvalidRequest("tool_choice requires a call, but no tool may be called")
    if chat.separate_reasoning and chat.keep_reasoning_in_text:
        raise InvalidRequest("separate_reasoning and keep_reasoning_in_text cannot go together")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InvalidRequest("continue_final_message and add_generation_prompt cannot go together")
    if chat.continue_final_message and chat.messages[-1].tool_calls:
        # The prompt would end with the message's text, before its calls.
        raise InvalidRequest("a message with tool calls cannot be continued; add their results")


def may_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.tools) and chat.tool_choice != gateway_pb2.TOOL_CHOICE_NONE


def must_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.required_tool) or chat.tool_choice == gateway_pb2.TOOL_CHOICE_REQUIRED


def parameters_of(tool: gateway_pb2.Tool) -> dict[str, Any]:
    if tool.input_grammar:
        return deepcopy(INPUT_SCHEMA)  # Rendering may add to it.
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return read_json_object(f"the schema of {tool.name}", tool.parameters)


def _template_inputs(chat: gateway_pb2.Chat) -> dict[str, Any]:
    """Keyword arguments of transformers' renderer."""
    variables = read_json_object("template_variables", chat.template_variables or "{}")
    if reserved := _RESERVED_VARIABLES & variables.keys():
        raise InvalidRequest(f"a template variable cannot be named {min(reserved)}")
    inputs: dict[str, Any] = {
        "tools": [_tool(tool) for tool in chat.tools] or None,
        "add_generation_prompt": True,
    }
    if chat.reasoning_effort:  # Most templates have no levels, only this switch.
        inputs["enable_thinking"] = chat.reasoning_effort != "none"
        variables["reasoning_effort"] = chat.reasoning_effort
    if chat.continue_final_message:
        field = "reasoning_content" if continues_reasoning(chat) else "content"
        variables["continue_final_message"] = field
    if chat.continue_final_message or chat.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = chat.add_generation_prompt
    return inputs | variables


def _tool(tool: gateway_pb2.Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": (tool.parameters or tool.input_grammar) and parameters_of(tool),
        "strict": tool.strict or "",
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v != ""}}


def _parts(turn: gateway_pb2.ChatMessage, model: ServedModel) -> list[gateway_pb2.ChatMessage]:
    """Text and calls as two messages, for a template that would leave the calls out."""
    test = model.formats.tools and model.formats.tools.content_or_calls_test
    if not (turn.content and turn.tool_calls and test and test in model.codec.chat_template):
        return [turn]
    return [
        gateway_pb2.ChatMessage(role=turn.role, content=turn.content, reasoning=turn.reasoning),
        gateway_pb2.ChatMessage(role=turn.role, tool_calls=turn.tool_calls),
    ]


def _message(turn: gateway_pb2.ChatMessage, model: ServedModel) -> dict[str, Any]:
    content, reasoning = turn.content, turn.reasoning
    if model.formats.reasoning.framing and content and reasoning and turn.tool_calls:
        # gpt-oss's template has one place for what comes before a call, and refuses two.
        content, reasoning = "", f"{reasoning}\n\n{content}"
    test = turn.tool_calls and model.formats.tools and model.formats.tools.null_content_test
    is_none = not content and test and test in model.codec.chat_template
    optional = {
        **dict.fromkeys(_REASONING_KEYS, reasoning),
        "name": turn.name,
        "tool_call_id": turn.tool_call_id,
        "tool_calls": [_call(call) for call in turn.tool_calls],
    }
    return {"role": turn.role, "content": None if is_none else content} | {
        k: v for k, v in optional.items() if v
    }


def _call(call: gateway_pb2.ToolCall) -> dict[str, Any]:
    arguments = read_json_object("the text of a tool call's arguments", call.arguments or "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
