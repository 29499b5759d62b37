"""The body of /v1/chat/completions."""

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.conversation import Conversation
from draftwire_gateway.entrypoints.http.common.fields import Count
from draftwire_gateway.entrypoints.http.common.options import Options
from draftwire_gateway.errors import InvalidRequest


class ChatRequest(Options, Conversation):
    provider_tools = frozenset({"web_search_options"})

    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None  # The newer name above overrides this one.
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True

    def to_requests(self, default_max_tokens: int) -> list[gateway_pb2.GenerateRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest.of("top_logprobs", "top_logprobs needs logprobs to be true")
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens or None)
        request = self._request(
            chat=self.to_chat(),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [request]
