"""How each family writes a tool call. The parser and the grammars are both made from this.

A call's body is literal text with these placeholders. The last of them holds the arguments.

    $name        the tool's name
    $number      the call's number
    $any         a few words of a header, which say nothing of the call
    $json        the arguments, as a JSON object
    $object      a JSON object with the name and the arguments
    $objects     a JSON list of those
    $parameters  each argument by itself, as `Parameter` says
    $bare        the arguments as JSON with bare keys, and strings between two `quote`s

A grammar writes white space as it stands here. The parser takes any, or none.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

NAME = r"[\w.-]{1,128}"
PLACEHOLDER = re.compile(r"\$([a-z]+)")
# In a thought, a call's first marker is only being mentioned if this follows it.
AFTER_MENTION = r"[^\s\w{\[<]| +[^\s{\[<]"
# Open models call only functions, so a custom tool is one that takes its text.
INPUT_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}


class Parameter(NamedTuple):
    """One argument, whose value is JSON, or the text itself if it is a string."""

    open: str
    head: str  # With $key, and $string if it says "true" or "false" of the value being one.
    close: str
    padding: str = ""  # On both sides of the value.
    after: str = ""


@dataclass(frozen=True)
class ToolFormat:
    names: tuple[str, ...]  # vLLM's, for --tool-call-parser.
    signature: str  # A regex that finds this family's chat templates, if no earlier one does.
    open: str  # Empty if a call is bare JSON, which only the start of an answer can be.
    body: str
    close: str = ""  # Empty if a call ends with its JSON.
    separator: str | None = ""  # Between calls. None if a grammar allows only one.
    section: tuple[str, str] = ("", "")  # Around all the calls.
    parameter: Parameter | None = None
    quote: str = ""
    arguments_key: str = "arguments"
    call_id: str = "call_{digest:.24}"
    result_role: str = "tool"
    last_separator: bool = False  # Whether one may follow the last call too.
    # What models write too, and the parser takes.
    inner: tuple[str, str] = ("", "")  # The body's own tags, which are enough to mark a call.
    other_opens: tuple[str, ...] = ()
    other_bodies: tuple[str, ...] = ()
    other_trailers: tuple[str, ...] = ()

    @cached_property
    def kind(self) -> str:
        """The placeholder that holds the arguments."""
        return str(PLACEHOLDER.findall(self.body)[-1])

    @property
    def opens(self) -> tuple[str, ...]:
        return (self.open or "{", *self.other_opens, *filter(None, self.inner[:1]))

    @property
    def literals(self) -> tuple[str, ...]:
        others = (*self.other_opens, *self.other_bodies, *self.other_trailers)
        own = (self.open, self.body, self.close, self.quote)
        return (*own, *self.section, *(self.parameter or ()), *others)


def _dsml(name: str, section: str, space: str = "") -> ToolFormat:
    tag = f"｜DSML｜{space}"
    return ToolFormat(
        names=(name,),
        signature=rf"(?s)\A(?=.*｜DSML｜).*['\"｜}}]{space}{section}['\">]",
        section=(f"<{tag}{section}>\n", f"\n</{tag}{section}>"),
        open=f"<{tag}invoke",
        body=' name="$name">\n$parameters',
        close=f"</{tag}invoke>",
        separator="\n",
        parameter=Parameter(
            f"<{tag}parameter", ' name="$key" string="$string">', f"</{tag}parameter>", after="\n"
        ),
    )


def _glm(names: tuple[str, ...], signature: str, space: str) -> ToolFormat:
    return ToolFormat(
        names,
        signature,
        open="<tool_call>",
        body=f"$name{space}$parameters",
        close="</tool_call>",
        separator=space,
        parameter=Parameter(
            "<arg_key>", f"$key</arg_key>{space}<arg_value>", "</arg_value>", after=space
        ),
    )


HERMES = ToolFormat(
    names=("hermes", "granite4"),
    signature="<tool_call>",
    open="<tool_call>",
    body="\n$object\n",
    close="</tool_call>",
    separator="\n",
)

TOOL_FORMATS = (
    ToolFormat(
        names=("qwen3_coder", "qwen3_xml", "mimo"),
        signature=r"(?s)<tool_call>.{0,40}<function=",
        open="<tool_call>",
        body="\n<function=$name>\n$parameters</function>\n",
        close="</tool_call>",
        separator="\n",
        inner=("<function=", "</function>"),
        last_separator=True,  # Nemotron's does, and would otherwise have to call again.
        parameter=Parameter("<parameter=", "$key>", "</parameter>", padding="\n", after="\n"),
    ),
    _glm(("glm45",), r"</arg_key>(\n|\\n)<arg_value>", space="\n"),
    _glm(("glm47",), "<arg_key>", space=""),
    HERMES,
    ToolFormat(
        names=("gemma4",),
        signature=r"<\|tool_call>",
        open="<|tool_call>",
        body="call:$name$bare",
        close="<tool_call|>",
        quote='<|"|>',
    ),
    ToolFormat(
        names=("openai",),
        signature=r"to=functions\.|<\|channel\|>commentary",
        open="<|channel|>commentary to=functions.",
        body="$name <|constrain|>json<|message|>$json",
        separator=None,
        other_opens=(" to=functions.", "<|channel|>analysis to=functions."),
        other_bodies=("$name$any<|message|>$json",),
        other_trailers=("<|call|>",),
    ),
    ToolFormat(
        names=("kimi_k2",),
        signature=r"<\|tool_call_argument_begin\|>",
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        open="<|tool_call_begin|>",
        body="functions.$name:$number<|tool_call_argument_begin|>$json",
        close="<|tool_call_end|>",
        call_id="functions.{name}:{number}",  # The template shows an earlier call by its id alone.
        other_bodies=("$name:$number<|tool_call_argument_begin|>$json",),
    ),
    ToolFormat(
        names=("minimax_m2",),
        signature="<minimax:tool_call>",
        section=("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
        open="<invoke",
        body=' name="$name">\n$parameters',
        close="</invoke>",
        separator="\n",
        parameter=Parameter("<parameter", ' name="$key">', "</parameter>", after="\n"),
    ),
    ToolFormat(
        names=("granite",),
        signature=r"<\|tool_call\|> followed by a JSON list",
        open="<|tool_call|>",
        body="$objects",
        separator=None,
        other_opens=("<tool_call>",),  # Granite 3.1 writes this, whatever its template asks.
    ),
    ToolFormat(
        names=("phi4_mini_json",),
        signature=r"<\|/tool\|>",
        section=("", "<|/tool_call|>"),
        open="<|tool_call|>",
        body="$objects",
        separator=None,
        # The template makes a token of any role, and <|tool|> is the one that lists the tools.
        result_role="tool_response",
        other_opens=("functools[",),  # vLLM's template for Phi-4-mini asks for this.
    ),
    ToolFormat(
        names=("nemotron_json",),
        signature="<TOOLCALL>",
        section=("", "</TOOLCALL>"),
        open="<TOOLCALL>",
        body="$objects",
        separator=None,
    ),
    _dsml("deepseek_v32", "function_calls"),
    _dsml("deepseek_v41", "calls", space=" "),
    _dsml("deepseek_v4", "tool_calls"),
    ToolFormat(
        names=("deepseek_v3",),
        signature=r"(?s)<｜tool▁sep｜>.{0,80}```json",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        open="<｜tool▁call▁begin｜>",
        body="function<｜tool▁sep｜>$name\n```json\n$json\n```",
        close="<｜tool▁call▁end｜>",
        separator="\n",
    ),
    ToolFormat(
        names=("deepseek_v31",),
        signature="<｜tool▁sep｜>",
        section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
        open="<｜tool▁call▁begin｜>",
        body="$name<｜tool▁sep｜>$json",
        close="<｜tool▁call▁end｜>",
    ),
    ToolFormat(
        names=("mistral",),
        signature=r"\[ARGS\]",
        open="[TOOL_CALLS]",
        body="$name[ARGS]$json",
        call_id="{digest:.9}",  # Mistral's templates refuse any other length.
        other_bodies=("$name[CALL_ID]$any[ARGS]$json", "$name$json"),
    ),
    ToolFormat(
        names=("mistral",),
        signature=r"\[TOOL_CALLS\]",
        open="[TOOL_CALLS]",
        body="$objects",
        separator=None,
        call_id="{digest:.9}",
    ),
    ToolFormat(
        names=("llama3_json", "llama4_json"),
        signature=r'"parameters": dictionary of argument',
        open="",
        body="$object",
        separator=None,  # The templates refuse a message with two calls.
        arguments_key="parameters",
        other_opens=("<|python_tag|>",),
        other_trailers=(";",),
    ),
)
