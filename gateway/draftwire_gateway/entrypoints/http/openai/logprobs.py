"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence

from draftwire.v1 import gateway_pb2
from draftwire_gateway.entrypoints.http.common.json_wire import Json

# JSON has no infinity. This is what OpenAI writes for it.
_LOWEST = -9999.0


def chat_logprobs(positions: Sequence[gateway_pb2.Logprobs]) -> Json:
    content = [
        {**_entry(position.token), "top_logprobs": [_entry(token) for token in position.top]}
        for position in positions
    ]
    return {"content": content}


def completion_logprobs(positions: Sequence[gateway_pb2.Logprobs], shift: int) -> Json:
    """`shift` is the length of the text before the one that these offsets count in."""
    return {
        "tokens": [_name(each.token) for each in positions],
        "token_logprobs": [_logprob(each.token) for each in positions],
        "top_logprobs": [_top(each) for each in positions],
        "text_offset": [each.text_offset + shift for each in positions],
    }


def name_by_id(positions: Sequence[gateway_pb2.Logprobs]) -> None:
    """Does what `return_tokens_as_token_ids` asks, in place."""
    for position in positions:
        for token in (position.token, *position.top):
            token.text = f"token_id:{token.token_id}"


def prompt_logprobs(positions: Sequence[gateway_pb2.Logprobs]) -> Json:
    """vLLM's shape."""
    return {"prompt_logprobs": [_by_token_id(each) for each in positions]}


def _by_token_id(position: gateway_pb2.Logprobs) -> Json | None:
    """The prompt's own token is first."""
    if not position.token.HasField("logprob"):
        return None
    return {
        str(token.token_id): {"logprob": _logprob(token), "rank": rank, "decoded_token": token.text}
        for rank, token in ((position.token.rank, position.token), *enumerate(position.top, 1))
    }


def _entry(token: gateway_pb2.TokenLogprob) -> Json:
    return {"token": token.text, "logprob": _logprob(token), "bytes": list(token.utf8)}


def _logprob(token: gateway_pb2.TokenLogprob) -> float | None:
    if not token.HasField("logprob"):
        return None
    return token.logprob if token.logprob > _LOWEST else _LOWEST  # NaN compares false too.


def _top(position: gateway_pb2.Logprobs) -> Json | None:
    if not position.token.HasField("logprob"):
        return None
    top: Json = {}
    for token in (*position.top, position.token):
        top.setdefault(_name(token), _logprob(token))
    return top


def _name(token: gateway_pb2.TokenLogprob) -> str:
    """Names are keys, so parts of characters must not all be U+FFFD."""
    if "\ufffd" in token.text and token.text.encode() != token.utf8:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)
    return token.text
