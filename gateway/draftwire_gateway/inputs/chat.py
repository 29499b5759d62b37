"""Checks a chat, and renders it with the chat template."""

import re
from copy import deepcopy
from typing import Any

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.template_variables import (
    KEEP_THOUGHTS,
    THINKING_SWITCHES,
    reserved_variable,
)
from draftwire_gateway.formats.tools import INPUT_SCHEMA, NAME, ToolFormat
from draftwire_gateway.inputs.json_text import MAX_MARKS, has_too_many_marks, read_json_object
from draftwire_gateway.inputs.templates import effort, instructions, probes, thoughts
from draftwire_gateway.inputs.templates.history import Turn, read_history
from draftwire_gateway.inputs.templates.shape import Shape
from draftwire_gateway.inputs.templates.template import ChatTemplate, Variables
from draftwire_gateway.served_model import ServedModel

MAX_CALLS = 4096
# An agent's step has a call, its result, and often a reminder or an answer.
MAX_CHAT_MESSAGES = 4 * MAX_CALLS
MAX_TOOLS = 512

_ROLES = frozenset({"system", "user", "assistant", "tool"})


def encode_chat(
    chat: gateway_pb2.Chat,
    model: ServedModel,
    add_special_tokens: bool = False,
    answer_schema: str = "",
) -> list[int]:
    text = render_chat(chat, model, answer_schema)
    return model.codec.encode(text, add_special_tokens=add_special_tokens)


def render_chat(chat: gateway_pb2.Chat, model: ServedModel, answer_schema: str = "") -> str:
    codec = model.codec
    if not codec.chat_template:
        raise InvalidRequest.of(
            "messages", "this model has no chat template; send text or token ids"
        )
    _check_chat(chat)
    source = codec.tool_use_template if chat.tools else codec.chat_template
    tokens = tuple(sorted(codec.template_tokens.items()))
    template = ChatTemplate(source, tokens, model.formats, has_tools=bool(chat.tools))
    has_calls = bool(chat.tools) or any(m.tool_calls or m.role == "tool" for m in chat.messages)
    shape = probes.find_shape(template, has_calls, chat.messages[-1].role == "user")
    variables = _variables(chat, template, shape, model.template_defaults)
    history = read_history(chat.messages, variables.get("add_generation_prompt", True))
    _check_history(chat, history, template, shape)

    if history[0].role == "system" and variables.get("thinking"):
        history = instructions.instruct(history, after=effort.thinking_instruction(template))
    if chat.tools:
        if answer_schema:
            schema = read_json_object("the schema", answer_schema, "structure")
            history = instructions.show_schema(history, schema)
        tools = [_tool(tool) for tool in chat.tools]
        history, shown = instructions.show_tools(template, tool_format(model), history, tools)
        variables = shown | variables
    try:
        text = thoughts.render(template, shape, history, variables)
        text.encode()  # An escape in JSON text can make half a surrogate pair.
    except Exception as error:  # A template is a program, and may raise anything.
        cause = str(error).partition("\nRendered chat:")[0]
        raise InvalidRequest(
            f"the chat template refused the messages: {cause}",
            param="messages",
            cause="the chat template refused them",
        ) from error
    return text


def _variables(
    chat: gateway_pb2.Chat, template: ChatTemplate, shape: Shape, defaults: Variables
) -> Variables:
    """The request's own variables override its effort, which overrides the server's defaults."""
    own, variables = _own_variables(chat), dict(defaults)
    if isinstance(default := variables.get("reasoning_effort"), str):
        del variables["reasoning_effort"]
    if chat.reasoning_effort:
        variables |= _for_effort(template, chat.reasoning_effort, _thinks(chat))
    elif isinstance(default, str):
        variables = _for_effort(template, default, default.lower() != "none") | variables
    variables |= own
    if isinstance(keeps := variables.get(KEEP_THOUGHTS), bool):
        variables |= thoughts.switch_variables(template, shape, keeps) | own
    if chat.continue_final_message:
        field = "reasoning_content" if continues_reasoning(chat) else "content"
        variables["continue_final_message"] = field
    if chat.continue_final_message or chat.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = chat.add_generation_prompt
    return variables


def _for_effort(template: ChatTemplate, level: str, thinks: bool) -> Variables:
    switches = dict.fromkeys(THINKING_SWITCHES, thinks)
    return effort.effort_variables(template, level.lower()) | switches


def _own_variables(chat: gateway_pb2.Chat) -> Variables:
    variables = read_json_object(
        "template_variables", chat.template_variables or "{}", "template_variables"
    )
    if name := reserved_variable(variables):
        raise InvalidRequest.of("template_variables", f"a template variable cannot be named {name}")
    return variables


def _thinks(chat: gateway_pb2.Chat) -> bool:
    """For a chat with an effort. Most templates have no levels, only a switch."""
    own = _own_variables(chat)
    switches = (own[name] for name in THINKING_SWITCHES if name in own)
    return bool(next(switches, chat.reasoning_effort.lower() != "none"))


def _check_history(
    chat: gateway_pb2.Chat, history: list[Turn], template: ChatTemplate, shape: Shape
) -> None:
    if chat.continue_final_message and history[-1].calls:
        # The prompt would end with the message's text, before its calls.
        raise InvalidRequest.of(
            "messages", "a message with tool calls cannot be continued; add their results"
        )
    for role in sorted({turn.role for turn in history} - _ROLES):
        if not probes.shows_role(template, shape, role):
            raise InvalidRequest(
                f"the chat template cannot show the role {role!r:.64}",
                param="messages",
                cause="the chat template cannot show a role",
            )


def tool_format(model: ServedModel) -> ToolFormat:
    if not model.formats.tools:
        raise InvalidRequest.of(
            "tools",
            "tools need a chat template that writes calls in a known format, such as <tool_call> "
            "tags; the gateway's --tool-call-parser names one",
        )
    return model.formats.tools


def continues_reasoning(chat: gateway_pb2.Chat) -> bool:
    last = chat.messages[-1]
    return chat.continue_final_message and bool(last.reasoning) and not last.content


def thinking_token_budget(chat: gateway_pb2.Chat) -> int | None:
    """An effort of none is a budget of zero, since some templates open a thought regardless."""
    if chat.reasoning_effort.lower() == "none" and not _thinks(chat):
        return 0
    return chat.thinking_token_budget if chat.HasField("thinking_token_budget") else None


def _check_chat(chat: gateway_pb2.Chat) -> None:
    for param, noun, count, most in (
        ("messages", "chat messages", len(chat.messages), MAX_CHAT_MESSAGES),
        ("messages", "calls", sum(len(m.tool_calls) for m in chat.messages), MAX_CALLS),
        ("tools", "tools", len(chat.tools), MAX_TOOLS),
    ):
        if count > most:
            raise InvalidRequest.of(param, f"a request may have {most} {noun}, not {count}")
    arguments = [call.arguments.encode() for turn in chat.messages for call in turn.tool_calls]
    if has_too_many_marks(arguments, b"[{,"):
        raise InvalidRequest.of(
            "messages", f"the calls' arguments may have {MAX_MARKS} opening brackets and commas"
        )
    if not chat.messages or not all(turn.role for turn in chat.messages):
        raise InvalidRequest.of(
            "messages", "a chat needs at least one message, and each message a role"
        )
    names = {tool.name for tool in chat.tools}
    if len(names) < len(chat.tools) or not all(re.fullmatch(NAME, n) for n in names):
        raise InvalidRequest.of(
            "tools", "each tool needs a name of its own, of letters, digits, _, . and -"
        )
    if any(tool.input_grammar and tool.parameters for tool in chat.tools):
        raise InvalidRequest.of("tools", "a tool has parameters or an input_grammar, and not both")
    if chat.tool_choice not in gateway_pb2.ToolChoice.values():
        raise InvalidRequest.of("tool_choice", f"there is no tool_choice {chat.tool_choice}")
    if chat.required_tool and chat.required_tool not in names:
        raise InvalidRequest(
            f"the required tool {chat.required_tool!r} is not among the tools",
            param="tool_choice",
            cause="the required tool is not among the tools",
        )
    if must_call_tools(chat) and not may_call_tools(chat):
        raise InvalidRequest.of(
            "tool_choice", "tool_choice requires a call, but no tool may be called"
        )
    if chat.separate_reasoning and chat.keep_reasoning_in_text:
        raise InvalidRequest.of(
            "separate_reasoning", "separate_reasoning and keep_reasoning_in_text cannot go together"
        )
    if chat.continue_final_message and chat.add_generation_prompt:
        raise InvalidRequest.of(
            "continue_final_message",
            "continue_final_message and add_generation_prompt cannot go together",
        )


def may_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.tools) and chat.tool_choice != gateway_pb2.TOOL_CHOICE_NONE


def must_call_tools(chat: gateway_pb2.Chat) -> bool:
    return bool(chat.required_tool) or chat.tool_choice == gateway_pb2.TOOL_CHOICE_REQUIRED


def parameters_of(tool: gateway_pb2.Tool) -> dict[str, Any]:
    if tool.input_grammar:
        return deepcopy(INPUT_SCHEMA)  # Rendering may add to it.
    if not tool.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return read_json_object(f"the schema of {tool.name}", tool.parameters, "tools")


def _tool(tool: gateway_pb2.Tool) -> dict[str, Any]:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": (tool.parameters or tool.input_grammar) and parameters_of(tool),
        "strict": tool.strict or "",
    }
    return {"type": "function", "function": {k: v for k, v in function.items() if v != ""}}
