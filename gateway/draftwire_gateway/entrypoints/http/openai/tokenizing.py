"""vLLM's /tokenize, /detokenize and /tokenizer_info. Call `answer` off the event loop."""

from typing import ClassVar

from pydantic import Field

from draftwire_gateway.entrypoints.http.common.conversation import ChatFields, OpenAIMessage
from draftwire_gateway.entrypoints.http.common.fields import Items, TokenIds
from draftwire_gateway.entrypoints.http.common.json_wire import Json
from draftwire_gateway.entrypoints.http.common.options import Addressed
from draftwire_gateway.errors import InvalidRequest
from draftwire_gateway.inputs.chat import MAX_CHAT_MESSAGES, encode_chat
from draftwire_gateway.inputs.validation import check_vocabulary
from draftwire_gateway.served_model import ServedModel


class TokenizeRequest(Addressed, ChatFields):
    neutral: ClassVar = {"return_token_strs": (False,), "chat_template": (), "documents": ([],)}

    prompt: str | None = None
    messages: Items[OpenAIMessage] = Field(default_factory=list, max_length=MAX_CHAT_MESSAGES)
    add_special_tokens: bool | None = None

    def answer(self, model: ServedModel) -> Json:
        if self.prompt is not None:
            if extra := self.model_fields_set & ChatFields.model_fields.keys():
                raise InvalidRequest.of(min(extra), f"{min(extra)} cannot go with a prompt")
            special = self.add_special_tokens is not False
            tokens = model.codec.encode(self.prompt, add_special_tokens=special)
        elif not self.messages:
            raise InvalidRequest.of("prompt", "a request needs a prompt or messages")
        elif self.add_special_tokens:
            raise InvalidRequest.of(
                "add_special_tokens", "add_special_tokens cannot go with messages"
            )
        else:
            tokens = encode_chat(self.to_chat(), model)
        return {"count": len(tokens), "max_model_len": model.info.max_model_len, "tokens": tokens}


class DetokenizeRequest(Addressed):
    tokens: TokenIds

    def answer(self, model: ServedModel) -> Json:
        _check_tokenizer(model)
        check_vocabulary("tokens", "token", self.tokens, model)
        if (count := len(self.tokens)) > (limit := model.info.max_model_len):
            raise InvalidRequest.of(
                "tokens", f"there are {count} tokens; the context holds {limit}"
            )
        return {"prompt": model.codec.decode(self.tokens)}


def tokenizer_info(model: ServedModel) -> Json:
    """Has the keys of a tokenizer_config.json that the gateway knows."""
    _check_tokenizer(model)
    codec = model.codec
    return {
        **codec.template_tokens,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": model.info.max_model_len,
        "chat_template": codec.chat_template or None,
    }


def _check_tokenizer(model: ServedModel) -> None:
    if not model.codec.tokenizer:
        raise InvalidRequest.of(None, "this model has no tokenizer")
