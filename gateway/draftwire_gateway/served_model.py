"""What the gateway knows of the model, all of it learnt from the target."""

from typing import Any

from draftwire.sampling import SamplingOptions
from draftwire.v1 import target_pb2
from draftwire_gateway.formats.selection import AUTO, select_formats
from draftwire_gateway.tokenizer import TextCodec


class ServedModel:
    def __init__(
        self,
        info: target_pb2.TargetServiceInfoResponse,
        text: target_pb2.TextConfig,
        reasoning_parser: str = AUTO,
        tool_call_parser: str | None = None,
        template_defaults: dict[str, Any] | None = None,
    ) -> None:
        self.template_defaults = template_defaults or {}
        self.info = info
        self.codec = TextCodec(text, info.max_model_len, info.vocab_size)
        self.eos_token_ids = frozenset(text.eos_token_ids)
        self.default_sampling = SamplingOptions.from_proto(text.default_sampling)
        self.max_new_tokens = text.max_new_tokens
        self.stop_strings = tuple(text.stop_strings)
        self.min_new_tokens, self.min_length = text.min_new_tokens, text.min_length
        templates = text.chat_template + text.tool_use_template
        self.formats = formats = select_formats(templates, reasoning_parser, tool_call_parser)
        literals = formats.reasoning.literals + (formats.tools.literals if formats.tools else ())
        self.marker_tokens = self.codec.added_tokens_in("\0".join(literals))
