"""What a response gives back of one prompt. It is written once, however many choices repeat it."""

from functools import partial

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import to_json
from draftwire_gateway.entrypoints.http.common.long_json import Pacer, Written, array, inside
from draftwire_gateway.entrypoints.http.openai.logprobs import completion_logprobs, prompt_logprobs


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

    async def take(self, echo: gateway_pb2.Echo, pacer: Pacer) -> None:
        message = self._message
        if message.echo:
            self.text, self.text_length = inside(echo.text), len(echo.text)
            if message.HasField("logprobs"):
                convert = partial(completion_logprobs, shift=0)
                self.logprobs = await pacer.columns(echo.logprobs, convert)
        if message.HasField("prompt_logprobs"):
            columns = await pacer.columns(echo.logprobs, prompt_logprobs)
            self.fields |= {name: array(runs) for name, runs in columns.items()}
