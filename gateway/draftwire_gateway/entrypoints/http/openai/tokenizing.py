"""vLLM's /tokenize and /detokenize. Call `answer` off the event loop."""

from typing import ClassVar

from pydantic import Field

from draftwire_gateway.entrypoints.http.common.conversation import Conversation, Message
from draftwire_gateway.entrypoints.http.common.fields import Items, TokenIds
from draftwire_gateway.entrypoints.http.common.json_wire import Json
from draftwire_gateway.entrypoints.http.common.options import Addressed
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, encode_chat
from draftwire_gateway.served_model import ServedModel


class TokenizeRequest(Addressed, Conversation):
    neutral: ClassVar = {"return_token_strs": (False,)}

    prompt: str | None = None
    messages: Items[Message] = Field(default_factory=list, max_length=MAX_CHAT_MESSAGES)
    add_special_tokens: bool | None = None

    def answer(self, model: ServedModel) -> Json:
        if self.prompt is not None:
            if extra := self.model_fields_set & Conversation.model_fields.keys():
                raise InvalidRequest(f"{min(extra)} cannot go with a prompt", param=min(extra))
            special = self.add_special_tokens is not False
            tokens = model.codec.encode(self.prompt, add_special_tokens=special)
        elif not self.messages:
            raise InvalidRequest("a request needs a prompt or messages", param="prompt")
        elif self.add_special_tokens:
            raise InvalidRequest(
                "add_special_tokens cannot go with messages", param="add_special_tokens"
            )
        else:
            tokens = encode_chat(self.to_chat(), model)
        return {"count": len(tokens), "max_model_len": model.info.max_model_len, "tokens": tokens}


class DetokenizeRequest(Addressed):
    tokens: TokenIds

    def answer(self, model: ServedModel) -> Json:
        if not model.codec.tokenizer:
            raise InvalidRequest("this model has no tokenizer")
        if (highest := max(self.tokens, default=0)) >= model.info.vocab_size:
            raise InvalidRequest(
                f"token {highest} is outside the vocabulary of {model.info.vocab_size}",
                param="tokens",
            )
        if len(self.tokens) > model.info.max_model_len:
            raise InvalidRequest(
                f"there are {len(self.tokens)} tokens; the context holds "
                f"{model.info.max_model_len}",
                param="tokens",
            )
        return {"prompt": model.codec.decode(self.tokens)}
