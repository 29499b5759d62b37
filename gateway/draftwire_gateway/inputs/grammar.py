"""Writes what a request's answer must match as an llguidance grammar.

The thought is part of the grammar, so the masks change where it ends, at any node of a tree.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import AFTER_MENTION, ToolFormat
from draftwire_gateway.inputs import chat as chats
from draftwire_gateway.inputs.call_grammar import first_marker, write_calls
from draftwire_gateway.inputs.json_text import read_json_object
from draftwire_gateway.inputs.lark import Lark, either
from draftwire_gateway.request import Parsing, Thought
from draftwire_gateway.served_model import ServedModel

MAX_REGEX_LENGTH = 256 << 10
MAX_GBNF_RULES = 1000  # Converting them takes quadratic time.

_NEWLINES = r"/\n{0,2}/"
# llguidance computes all the text that a grammar forces, and cannot be stopped meanwhile. With a
# greedy terminal, as in `/a+/ "a"`, that text has no end.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_REPEATS = re.compile(r"[*+~%]|,\s*\}")  # Without one of these, every terminal has a longest text.
# Lark's strings, comments and regexes, and then a token's name outside of those.
_TOKEN_NAME = re.compile(
    r'"(?:[^"\\]|\\.)*+"?|(?:#|//).*|/(?:[^/\\]|\\.)*+/?|(<[^<>\s\[][^<>\s]*+>)'
)


def needs_grammar(message: gateway_pb2.GenerateRequest) -> bool:
    return has_structure(message) or _constrains_calls(message.chat)


def _constrains_calls(chat: gateway_pb2.Chat) -> bool:
    has_strict_tools = any(tool.strict or tool.input_grammar for tool in chat.tools)
    return chats.must_call_tools(chat) or (chats.may_call_tools(chat) and has_strict_tools)


@contextmanager
def naming_the_field(message: gateway_pb2.GenerateRequest) -> Iterator[None]:
    """Blames a grammar's fault on the field that the grammar came from, if only one did."""
    try:
        yield
    except InvalidRequest as error:
        if error.param:
            raise
        param = None if _constrains_calls(message.chat) else "structure"
        raise InvalidRequest(
            str(error),
            param=param if has_structure(message) else "tools",
            cause="a schema, regex or grammar cannot be followed",
        ) from error


def has_structure(message: gateway_pb2.GenerateRequest) -> bool:
    return message.json_object or message.WhichOneof("structure") not in (None, "json_object")


def write_grammar(
    message: gateway_pb2.GenerateRequest, model: ServedModel, parsing: Parsing | None
) -> str:
    vocabulary = model.codec.vocabulary
    if vocabulary is None:
        raise InvalidRequest.of(
            "structure", "structured output needs a tokenizer that llguidance can read"
        )
    lark = Lark({k: v for k, v in model.marker_tokens.items() if vocabulary.is_special_token(v)})
    thinking = parsing if parsing and parsing.thought is not Thought.OVER else None
    header = lark.literal(thinking.reasoning.answer_header) if thinking else ""
    own, calls = _own_grammar(message, vocabulary), {}
    if parsing and parsing.tool_format:
        if own:
            raise InvalidRequest.of(
                "structure",
                "a request that may call tools cannot also have a regex, a grammar or a choice",
            )
        calls = _calls(lark, message.chat, parsing.tool_format)
        answer = _calls_or_answer(lark, message, parsing.tool_format, header, calls)
    elif not own:
        answer = f"{header} {_answer_json(lark, message)}"
    elif not thinking or covers_thought(message, thinking):
        return json.dumps({"grammars": [{"lark_grammar": own}]})
    else:
        answer = f"{header} @own"
    start = _with_thought(lark, thinking, lark.rule(answer), calls) if thinking else answer
    grammars = [{"lark_grammar": lark.source(start)}]
    return json.dumps({"grammars": grammars + [{"name": "own", "lark_grammar": own}] * bool(own)})


def _own_grammar(message: gateway_pb2.GenerateRequest, vocabulary: LLTokenizer) -> str:
    """The request's regex or grammar in Lark's syntax, if it has one."""
    if (kind := message.WhichOneof("structure")) not in ("regex", "grammar"):
        return ""
    if (length := len(message.regex or message.grammar)) > MAX_REGEX_LENGTH:
        raise InvalidRequest.of(
            "structure", f"a {kind} may have {MAX_REGEX_LENGTH} characters, not {length}"
        )
    if kind == "regex":
        [grammar] = json.loads(LLMatcher.grammar_from_regex(message.regex))["grammars"]
        return str(grammar["lark_grammar"])
    if (count := message.grammar.count("::=")) > MAX_GBNF_RULES:
        raise InvalidRequest.of(
            "structure", f"a GBNF grammar may have {MAX_GBNF_RULES} rules, not {count}"
        )
    try:
        source = any_to_lark(message.grammar)
    except Exception as error:  # The converter raises nothing narrower.
        cause = str(error)[:300]
        raise InvalidRequest(
            f"the grammar is neither Lark with a rule `start` nor GBNF: {cause}"
        ) from error

    def by_id(match: re.Match[str]) -> str:
        """The sandbox has no tokenizer to look names up in."""
        if not match[1]:
            return match[0]
        token, *more = vocabulary.tokenize_str(match[1], parse_special=True)
        if more or not vocabulary.is_special_token(token):
            raise InvalidRequest(f"the grammar's {match[1][:64]} is not a special token")
        return f"<[{token}]>"

    return _TOKEN_NAME.sub(by_id, source) + (_NO_FORCING if _REPEATS.search(source) else "")


def covers_thought(message: gateway_pb2.GenerateRequest, parsing: Parsing) -> bool:
    return parsing.reasoning.close in (message.regex or message.grammar).replace("\\", "")


def _with_thought(lark: Lark, parsing: Parsing, answer: str, calls: dict[str, str]) -> str:
    """A thought is closed before the answer, or else it ends in calls."""
    format, tools = parsing.reasoning, None if parsing.reasoning.framing else parsing.tool_format
    calls = calls if tools and tools.open else {}
    opens = [*calls, *tools.opens] if tools and calls else []
    text = lark.text_without([format.close, *dict.fromkeys(opens)])
    gap = "" if format.framing else r"/\n{1,2}/?"
    rest = f"{lark.then(text, format.close + format.next_message)} {gap} {answer}"
    tokens = lark.tokens_in("\0".join(tools.literals) if tools else "")
    pondered = [f"{text}? {each}" for each in tokens if each not in lark.tokens_in("".join(opens))]
    mentions = [f"/{AFTER_MENTION}/"]
    mentions += [lark.literal(tools.close)] if tools and tools.close else []
    for marker, call in calls.items():
        pondered.append(f"{lark.then(text, marker)} {either([call, *mentions])}")
        rest = either([rest, f"{lark.then(text, marker)} {call}"])
    if pondered:
        rest = f"{either(pondered)}* {rest}"
    if parsing.thought is Thought.OPEN:
        return rest
    if format.framing:
        return f"{lark.literal(format.open)} {rest} | {answer}"
    return f"{lark.then(_NEWLINES, format.open, lazy=True)} {rest} | {answer}"


def _answer_json(lark: Lark, message: gateway_pb2.GenerateRequest) -> str:
    if message.json_object:
        return lark.json({"type": "object"})
    return lark.json(read_json_object("the schema", message.json_schema, "structure"))


def _calls(lark: Lark, chat: gateway_pb2.Chat, format: ToolFormat) -> dict[str, str]:
    """Returns what follows each marker that can start calls. The usual marker comes first."""
    tools = {
        tool.name: chats.parameters_of(tool) if chats.must_call_tools(chat) or tool.strict else {}
        for tool in chat.tools
        if chat.required_tool in ("", tool.name)
    }
    inputs = {tool.name: tool.input_grammar for tool in chat.tools if tool.input_grammar}
    write = partial(write_calls, lark, format, tools, inputs, not chat.required_tool)
    tags = dict.fromkeys(("", format.inner[0]))
    return {tag or first_marker(format): lark.rule(write(tag)) for tag in tags}


def _calls_or_answer(
    lark: Lark,
    message: gateway_pb2.GenerateRequest,
    format: ToolFormat,
    header: str,
    calls: dict[str, str],
) -> str:
    at_once = [f"{lark.literal(marker)} {rest}" for marker, rest in calls.items()]
    if chats.must_call_tools(message.chat):  # A response format is only for an answer in text.
        return at_once[0]
    if has_structure(message):
        return either([*at_once, f"{header} {_answer_json(lark, message)}"])
    if not format.open:  # Only the start of the answer can be a call.
        prose = rf"/\s*[^{{\s](?s:.*)/ & {lark.text_without(format.other_opens)}"
        return f"{either([*at_once, lark.terminal(prose)])}?"
    prose = lark.text_without([*calls, *format.opens])
    after_prose = [f"{lark.then(prose, marker)} {rest}" for marker, rest in calls.items()]
    return either([f"{header} {prose}?", *(at_once if header else after_prose)])
