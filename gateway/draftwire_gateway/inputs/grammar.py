"""Writes what a request's answer must match as an llguidance grammar.

The thought is part of the grammar, so the masks change where it ends, at any node of a tree.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from draftwire.v1 import gateway_pb2
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.formats.tools import ToolFormat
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
    thought, header = _thought(lark, parsing) if parsing else ("", "")
    own = _own_grammar(message, vocabulary)
    if parsing and parsing.tool_format:
        if own:
            raise InvalidRequest.of(
                "structure",
                "a request that may call tools cannot also have a regex, a grammar or a choice",
            )
        answer = _calls_or_answer(lark, message, parsing.tool_format, header)
    elif not own:
        answer = f"{header} {_answer_json(lark, message)}"
    elif not (parsing and thought) or covers_thought(message, parsing):
        return json.dumps({"grammars": [{"lark_grammar": own}]})
    else:
        answer = f"{header} @own"
    grammars = [{"lark_grammar": lark.source(f"{thought} {answer}")}]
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


def _thought(lark: Lark, parsing: Parsing) -> tuple[str, str]:
    """What may come first, and what then comes before an answer that is not a call."""
    if parsing.thought is Thought.OVER:
        return "", ""
    format, tools = parsing.reasoning, parsing.tool_format
    text = lark.text_without([format.close])
    rest = lark.then(text, format.close + format.next_message)
    if pondered := lark.tokens_in(
        "\0".join(tools.literals) if tools and not format.framing else ""
    ):
        rest = f"({text}? {either(pondered)})* {rest}"
    if not format.framing:
        rest += r" /\n{1,2}/?"
    if parsing.thought is Thought.POSSIBLE:
        opening = lark.literal(format.open)
        if not format.framing:
            opening = lark.then(_NEWLINES, format.open, lazy=True)
        rest = f"({opening} {rest})?"
    return rest, lark.literal(format.answer_header)


def _answer_json(lark: Lark, message: gateway_pb2.GenerateRequest) -> str:
    if message.json_object:
        return lark.json({"type": "object"})
    return lark.json(read_json_object("the schema", message.json_schema, "structure"))


def _calls_or_answer(
    lark: Lark, message: gateway_pb2.GenerateRequest, format: ToolFormat, header: str
) -> str:
    chat = message.chat
    is_required = chats.must_call_tools(chat)
    if is_required and has_structure(message):
        raise InvalidRequest.of(
            "tool_choice", "a request that must call a tool cannot also have a response format"
        )
    tools = {
        tool.name: chats.parameters_of(tool) if is_required or tool.strict else {}
        for tool in chat.tools
        if chat.required_tool in ("", tool.name)
    }
    inputs = {tool.name: tool.input_grammar for tool in chat.tools if tool.input_grammar}
    marker = first_marker(format)
    rest = lark.rule(write_calls(lark, format, tools, inputs, several=not chat.required_tool))
    calls = f"{lark.literal(marker)} {rest}"
    if is_required:
        return calls
    if has_structure(message):
        return either([calls, f"{header} {_answer_json(lark, message)}"])
    if not marker:  # Only the start of the answer can be a call.
        prose = rf"/\s*[^{{\s](?s:.*)/ & {lark.text_without(format.other_opens)}"
        return f"{either([calls, lark.terminal(prose)])}?"
    prose = lark.text_without([marker, *format.opens])
    answers = [f"{header} {prose}?", calls if header else f"{lark.then(prose, marker)} {rest}"]
    if tag := format.inner[0]:
        rest = write_calls(lark, format, tools, inputs, several=True, after=tag)
        answers.append(f"{lark.then(prose, tag)} {rest}")
    return either(answers)
