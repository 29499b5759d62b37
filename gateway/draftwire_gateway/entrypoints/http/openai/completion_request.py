"""The body of /v1/completions."""

from typing import Annotated

from pydantic import PlainValidator, TypeAdapter

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.fields import Count, Items, TokenIds
from draftwire_gateway.entrypoints.http.common.options import GenerationBody
from draftwire_gateway.errors import InvalidRequest, TooLarge
from draftwire_gateway.inputs.validation import MAX_REQUEST_BYTES

# A trainer sends a whole step's prompts in one request.
MAX_TOTAL_CHOICES = 1024
# Each prompt gets its own copy of the options.
_MAX_COPIED_BYTES = 4 * MAX_REQUEST_BYTES

_TEXTS = TypeAdapter(Items[str])
_IDS = TypeAdapter(TokenIds)
_ID_LISTS = TypeAdapter(Items[TokenIds])


def _prompts(value: object) -> list[str] | list[list[int]]:
    """The first item decides the form, so that a fault is named once and not for every form."""
    match value:
        case [str() | list(), *_] if len(value) > MAX_TOTAL_CHOICES:
            raise ValueError(f"A request may have {MAX_TOTAL_CHOICES} prompts, not {len(value)}")
        case str():
            return [value]
        case [str(), *_]:
            return _TEXTS.validate_python(value, strict=True)
        case [list(), *_]:
            return _ID_LISTS.validate_python(value, strict=True)
        case [_, *_]:
            return [_IDS.validate_python(value, strict=True)]
    raise ValueError("Input should be a string, or a list of strings, token ids or lists of ids")


class CompletionRequest(GenerationBody):
    nullable = frozenset({"max_tokens"})

    prompt: Annotated[list[str] | list[list[int]], PlainValidator(_prompts)]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool = False

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        count = len(self.prompt)
        if count > 1 and (choices := count * (self.n or 1)) > MAX_TOTAL_CHOICES:
            raise InvalidRequest.of(
                "prompt",
                f"a request may have {MAX_TOTAL_CHOICES} choices, prompts times n, not {choices}",
            )
        if self.echo and len({self.logprobs, self.prompt_logprobs} - {None}) > 1:
            raise InvalidRequest.of(
                "prompt_logprobs", "prompt_logprobs must equal logprobs when echo is set"
            )
        shared = self._request(max_tokens=self.max_tokens, logprobs=self.logprobs, echo=self.echo)
        if count * shared.ByteSize() > _MAX_COPIED_BYTES:
            raise TooLarge(f"the options, once for each prompt, may have {_MAX_COPIED_BYTES} bytes")
        requests = [
            gateway_pb2.GenerateRequest(text=prompt)
            if isinstance(prompt, str)
            else gateway_pb2.GenerateRequest(token_ids=gateway_pb2.TokenIds(ids=prompt))
            for prompt in self.prompt
        ]
        for request in requests:
            request.MergeFrom(shared)
        return requests
