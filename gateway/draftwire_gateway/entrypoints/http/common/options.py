"""The fields that all requests to generate share. The request path checks their ranges."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.content import Content
from draftwire_gateway.entrypoints.http.common.fields import (
    MAX_UINT32,
    Count,
    Object,
    SchemaText,
    Seed,
    Strings,
    TokenIds,
    TopK,
    unsupported,
)
from draftwire_gateway.entrypoints.http.common.peer_options import PEER_OPTIONS
from draftwire_gateway.entrypoints.http.common.structure import (
    Choices,
    ResponseFormat,
    StructuredOutputs,
    one_of,
)
from draftwire_gateway.errors import InvalidRequest

# Some APIs have other names for these fields of GenerateRequest.
_SET_BY = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "logprobs": ("top_logprobs",),
    "stop": ("stop_sequences",),
    "messages": ("input",),
    "structure": (
        *("response_format", "structured_outputs", "output_format", "output_config", "text"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    ),
    "tools": ("functions",),
    "tool_choice": ("function_call",),
    "template_variables": ("chat_template_kwargs",),
}


def _by_token_id(biases: object) -> object:
    """Stops at the first fault, where pydantic would list them all."""
    if not isinstance(biases, dict):
        return biases
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10 and int(key) <= MAX_UINT32):
            raise unsupported("", "is not a token id", key[:20] or " ")
        if type(bias) not in (int, float) or abs(bias) > MAX_UINT32:
            raise ValueError(f"the bias of token {key} is not a number in range")
    return {int(key): bias for key, bias in biases.items()}


class Addressed(Object):
    model: str = ""


class StreamOptions(Object):
    labels = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Prediction(Object):
    type: Literal["content"]
    content: Content


class GenerationBody(Addressed):
    labels = frozenset(
        [
            "client_metadata",
            "metadata",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
            "safety_identifier",
            "service_tier",
            "session_id",
            "user",
            "verbosity",
        ]
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = PEER_OPTIONS

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str = ""
    prompt_logprobs: Count | None = None

    n: Count | None = None
    seed: Seed | None = None
    temperature: float | None = None
    top_k: TopK | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_by_token_id)] | None = None
    bad_words: Strings = Field(default_factory=list)
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    stop: Strings = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: Count = 0
    num_speculative_tokens: Count | None = None
    prediction: Prediction | None = None

    cache_salt: Annotated[str, Field(min_length=1)] | None = None
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, le=MAX_UINT32)] | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        """Returns one request for each prompt. The default is the model's own, or zero."""
        raise NotImplementedError

    def field_for(self, param: str) -> str | None:
        """Returns the field of this body that set a field of GenerateRequest."""
        names = (*_SET_BY.get(param, ()), param)
        given = {type(self).model_fields[name].alias or name for name in self.model_fields_set}
        return next((each for each in names if each in given), None)

    def _request(self, **fields: Any) -> gateway_pb2.GenerateRequest:
        """A field goes to GenerateRequest's field of the same name, if there is one."""
        names = gateway_pb2.GenerateRequest.DESCRIPTOR.fields_by_name
        given = {name: getattr(self, name) for name in GenerationBody.model_fields if name in names}
        kept = self.truncate_prompt_tokens
        given.update(
            prediction="".join(p.text for p in self.prediction.content) if self.prediction else "",
            seed=None if self.seed is None else self.seed % 2**64,
            truncate_prompt_tokens=kept and kept % 2**32,  # -1 keeps as many as fit.
            top_k=None if self.top_k is None else max(self.top_k, 0),
        )
        return gateway_pb2.GenerateRequest(**given, **self._structure(), **fields)

    def _structure(self) -> dict[str, Any]:
        structures = [
            *(self.response_format.structures() if self.response_format else ()),
            *(self.structured_outputs.structures() if self.structured_outputs else ()),
            ("json_schema", self.guided_json),
            ("regex", self.guided_regex),
            ("regex", one_of(self.guided_choice)),
            ("grammar", self.guided_grammar),
        ]
        given = [(name, value) for name, value in structures if value is not None]
        if len(given) > 1:
            raise InvalidRequest.of(
                None,
                "an answer can match only one structure, among response_format, "
                "structured_outputs, and the guided_ fields",
            )
        return dict(given)
