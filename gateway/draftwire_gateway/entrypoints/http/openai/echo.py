"""What a response gives back of one prompt. It is written once, however many choices repeat it."""

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json, to_json
from draftwire_gateway.entrypoints.http.common.long_json import (
    Pacer,
    Positions,
    Written,
    array,
    inside,
)
from draftwire_gateway.entrypoints.http.openai.logprobs import (
    completion_logprobs,
    name_by_id,
    prompt_logprobs,
)


class PromptEcho:
    def __init__(
        self, message: gateway_pb2.GenerateRequest, start: gateway_pb2.Start, *, token_ids: bool
    ) -> None:
        self._message = message
        self.is_empty = not (token_ids or message.echo or message.HasField("prompt_logprobs"))
        self.text = b""
        self.text_length = 0
        self.logprobs: dict[str, list[bytes]] = {}  # `echo` puts these before the answer's.
        self.fields: dict[str, Written] = {}  # vLLM puts these beside the answer.
        if token_ids:
            ids = to_json(list(start.prompt_token_ids))
            self.fields["prompt_token_ids"] = Written([ids.encode()])

    async def take(self, echo: gateway_pb2.Echo, pacer: Pacer, *, names_by_id: bool) -> None:
        message = self._message

        def convert(positions: Positions) -> Json:
            if names_by_id:
                name_by_id(positions)
            return completion_logprobs(positions, 0)

        if message.HasField("prompt_logprobs"):  # These keep the tokens' text, so they go first.
            columns = await pacer.columns(echo.logprobs, prompt_logprobs)
            self.fields |= {name: array(runs) for name, runs in columns.items()}
        if message.echo:
            self.text, self.text_length = inside(echo.text), len(echo.text)
            if message.HasField("logprobs"):
                self.logprobs = await pacer.columns(echo.logprobs, convert)
