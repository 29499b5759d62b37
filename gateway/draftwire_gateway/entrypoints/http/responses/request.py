"""The body of /v1/responses."""

import json
from typing import Annotated, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from draftwire.openai_chat import TOOL_CHOICES
from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.block_request import AgentRequest, History
from draftwire_gateway.entrypoints.http.common.built_in_tools import OPENAI_TOOLS
from draftwire_gateway.entrypoints.http.common.content import (
    AS_TEXT,
    MediaCheck,
    MixedContent,
    Part,
    TextPart,
    joined,
)
from draftwire_gateway.entrypoints.http.common.conversation import template_variables
from draftwire_gateway.entrypoints.http.common.fields import (
    Arguments,
    Count,
    Items,
    JsonText,
    LeftOut,
    Object,
    Opaque,
    by_type,
    word_or,
)
from draftwire_gateway.entrypoints.http.common.structure import Structure
from draftwire_gateway.entrypoints.http.common.tools import AS_ARGUMENTS, ToolList, full_name
from draftwire_gateway.entrypoints.http.responses.tools import (
    ONE_TOOL,
    Member,
    NamedByType,
    Reference,
    References,
    Tools,
    ToolUpdate,
    define,
)
from draftwire_gateway.errors import InvalidRequest

_STATELESS = "this server keeps no responses, so send the whole history as `input`"


class Item(Object):
    labels = frozenset(
        {"async", "id", "status", "phase", "caller", "created_by", "parsed_arguments"}
    )

    type: str


class MessageItem(Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: MixedContent


class ReasoningItem(Item):
    labels = Item.labels | {"encrypted_content"}  # Only OpenAI can read it.

    content: Items[TextPart] = Field(default_factory=list)
    summary: Items[TextPart] = Field(default_factory=list)


class CallItem(Item):
    call_id: str
    name: str = Field(min_length=1)
    namespace: str = ""
    arguments: Arguments


class CustomCallItem(CallItem):
    arguments: Annotated[str, AS_ARGUMENTS] = Field(alias="input")


class ShellCallItem(NamedByType, CallItem):
    labels = Item.labels | {"environment"}

    arguments: str = Field(alias="action")

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_written(cls, given: object, info: ValidationInfo) -> str:
        """Clients reorder the members, and add empty ones."""
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        _, schema = OPENAI_TOOLS[info.data["name"]]
        names = (name for name in schema["properties"] if given.get(name) not in (None, {}))
        return json.dumps({name: given[name] for name in names}, ensure_ascii=False)


class PatchCallItem(ShellCallItem):
    arguments: str = Field(alias="operation")


class CallOutput(Item):
    labels = Item.labels | {"name", "namespace", "max_output_length"}

    call_id: str = ""
    output: MixedContent

    @property
    def text(self) -> str:
        return joined(self.output)


class LocalShellOutput(CallOutput):
    @model_validator(mode="before")
    @classmethod
    def _add_call_id(cls, given: dict[str, object]) -> object:
        """OpenAI's own type has the call's id in `id`, and openai-agents has it in `call_id`."""
        return given | {"call_id": given.get("call_id") or given.get("id")}


class PatchOutput(CallOutput):
    output: MixedContent = Field(default_factory=list)
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        return f"The patch {self.status}.\n{super().text}".strip()


class Outcome(Opaque):
    exit_code: int | None = None


class CommandOutput(Part, Opaque):
    stdout: str = ""
    stderr: str = ""
    outcome: Outcome

    def as_text(self) -> TextPart:
        code = self.outcome.exit_code
        end = "[Timed out]" if code is None else f"[Exit code {code}]"
        return TextPart(type="text", text="\n".join(filter(None, [self.stdout, self.stderr, end])))


class ShellOutput(CallOutput):
    output: Items[Annotated[TextPart, by_type({"text": CommandOutput}, "text"), AS_TEXT]]


class TimeReminder(Item):
    current_time: str


class AllowedTools(Object):
    type: str
    mode: Literal["auto", "required"] = "auto"
    tools: References


class AddedTools(Item):
    labels = Item.labels | {"call_id", "execution", "role"}

    tools: Tools


class ReasoningConfig(Object):
    # The reasoning is returned in full, in place of a summary.
    labels = frozenset({"summary", "generate_summary"})
    neutral: ClassVar = {
        "mode": ("standard",),
        "experimental": ({},),
    }

    effort: str = ""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class TextFormat(Object):
    labels = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    text: JsonText = Field(default="", alias="schema")

    def structure(self) -> Structure | None:
        if (self.type == "json_schema") != bool(self.text):
            raise InvalidRequest.of(
                "text.format.schema",
                'text.format has a schema if, and only if, its type is "json_schema"',
            )
        return None if self.type == "text" else (self.type, self.text or True)


class TextConfig(Object):
    labels = frozenset({"verbosity"})

    format: TextFormat = TextFormat()


class ConfigurationUpdate(Item):
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig | None = None
    tools: ToolUpdate = ToolUpdate()


class CacheOptions(Opaque):
    prewarm: bool = False


_PROVIDER_ITEMS = (
    "clock_call*",
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_*",
    "program",
    "program_output",
    "tool_search_call",
    "web_search_call",
)
_ITEMS: dict[str, type[Object]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutput,
    "shell_call": ShellCallItem,
    "shell_call_output": ShellOutput,
    "local_shell_call": ShellCallItem,
    "local_shell_call_output": LocalShellOutput,
    "apply_patch_call": PatchCallItem,
    "apply_patch_call_output": PatchOutput,
    "additional_tools": AddedTools,
    "tool_search_output": AddedTools,
    "configuration_update": ConfigurationUpdate,
    "current_time_reminder": TimeReminder,
    "reasoning_deadline": Opaque,
    **dict.fromkeys(_PROVIDER_ITEMS, LeftOut),
}
_CHOICE = word_or(TOOL_CHOICES, by_type({**ONE_TOOL, "allowed_tools": AllowedTools}))


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _without_logprobs(extras: list[str]) -> list[str]:
    """The others are for providers' tools, and for reasoning, which comes as plain text."""
    if "message.output_text.logprobs" in extras:
        raise ValueError("This API returns no logprobs; /v1/chat/completions does")
    return extras


class ResponsesRequest(AgentRequest):
    labels = AgentRequest.labels | {
        "access_programs",
        "background_options",
        "image",
        "max_tool_calls",  # It counts only providers' tools.
        "storage_routing",
    }
    neutral: ClassVar = AgentRequest.neutral | {
        "context_management": ([],),
        "truncation": ("disabled", "auto"),
    }
    reasons: ClassVar = dict.fromkeys(("previous_response_id", "conversation"), _STATELESS)

    input: Annotated[
        Items[Annotated[Object, by_type(_ITEMS, "message")]], BeforeValidator(_as_items)
    ]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Tools = Field(default_factory=list)
    choice: Annotated[str | Reference | AllowedTools, _CHOICE] = Field("auto", alias="tool_choice")
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    metadata: JsonText = "{}"
    include: Annotated[Items[str], AfterValidator(_without_logprobs)] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    @property
    def tool_choice(self) -> str | Reference:
        """Allowed tools narrow `callable_tools`, which leaves only their mode to say here."""
        return self.choice.mode if isinstance(self.choice, AllowedTools) else self.choice

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        effort, text = self.reasoning.effort, self.text
        for item in self.input:
            if isinstance(item, ConfigurationUpdate):
                effort, text = item.reasoning.effort or effort, item.text or text
        chat = gateway_pb2.Chat(
            messages=self._history().messages(),
            tools=[each.to_proto() for each in self.callable_tools().values()],
            single_tool_call=not self.parallel_tool_calls,
            template_variables=template_variables(
                self.chat_template_kwargs,
                None,
                keeps_thoughts=self.reasoning.context == "all_turns",
            ),
            reasoning_effort=effort,
            thinking_token_budget=self.thinking_token_budget,
        )
        if isinstance(choice := self.tool_choice, Reference):
            chat.required_tool = choice.key
        else:
            chat.tool_choice = TOOL_CHOICES[choice]
        limit = 0 if self.prompt_cache_options.prewarm else self.max_output_tokens
        max_tokens = (default_max_tokens or None) if limit is None else limit
        return [self._chat_request(chat, max_tokens, text.format.structure())]

    def callable_tools(self) -> dict[str, Member]:
        tools = ToolList[Member]()
        define(tools, self.tools, again=False)
        for item in self.input:
            if isinstance(item, AddedTools):
                define(tools, item.tools, again=True)
            elif isinstance(item, ConfigurationUpdate):
                item.tools.apply(tools)
        if isinstance(self.choice, AllowedTools):
            tools.keep_only(each.key for each in self.choice.tools)
        return tools.enabled()

    def _history(self) -> History:
        history, media = History(), MediaCheck()
        without_id = 0  # This counts the last calls that have no id.
        if self.instructions:
            history.text("system", [self.instructions])
        for index, item in enumerate(self.input):
            match item:
                case MessageItem():
                    media.content(item.content, f"input[{index}]")
                    history.text(item.role, (part.text for part in item.content))
                case ReasoningItem() if parts := item.content or item.summary:
                    history.reasoning(part.text for part in parts)
                case CallItem():
                    history.call(item.call_id, full_name(item.namespace, item.name), item.arguments)
                    without_id = 0 if item.call_id else without_id + 1
                case CallOutput(call_id="") if not without_id:  # It answers no call, so is a note.
                    history.text("developer", [item.text])
                case CallOutput():
                    media.result(item.output)
                    history.result(item.call_id, item.text)
                    without_id -= not item.call_id
                case TimeReminder():
                    history.text("developer", [f"The time is {item.current_time}."])
        if self.reasoning.context == "current_turn":
            history.clear_thoughts()
        return history
