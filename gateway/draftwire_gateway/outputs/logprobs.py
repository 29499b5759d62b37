"""Puts tokens' text beside the target's logprobs, for answers and for echoed prompts."""

from collections.abc import Sequence

from draftwire.v1 import gateway_pb2, target_pb2
from draftwire_gateway.outputs.detokenizer import Detokenizer
from draftwire_gateway.tokenizer import TextCodec


def keep_top(raw: list[target_pb2.RawLogprobs], count: int | None) -> list[target_pb2.RawLogprobs]:
    """A pass that scores the prompt lists as many top tokens as the prompt or the answer wants."""
    if count is None:
        return []
    for each in raw:
        del each.top_token_ids[count:], each.top_logprobs[count:]
    return raw


def describe_position(
    codec: TextCodec, token: int, raw: target_pb2.RawLogprobs | None, text_offset: int
) -> gateway_pb2.Logprobs:
    if raw is None:
        return gateway_pb2.Logprobs(token=_describe(codec, token, None), text_offset=text_offset)
    top = zip(raw.top_token_ids, raw.top_logprobs, strict=True)
    own = _describe(codec, token, raw.logprob)
    own.rank = raw.rank
    return gateway_pb2.Logprobs(
        token=own, top=[_describe(codec, *each) for each in top], text_offset=text_offset
    )


def echo_prompt(
    codec: TextCodec,
    token_ids: Sequence[int],
    sent_text: str,
    scores: Sequence[target_pb2.RawLogprobs] | None,
) -> gateway_pb2.Echo:
    """`scores` are for the tokens after the first. Call it off the event loop."""
    decoded = codec.decode(token_ids)
    echo = gateway_pb2.Echo(text=sent_text or decoded)
    if scores is not None:
        # The tokenizer may have put a special token in front of the text.
        offset = -max(decoded.find(echo.text), 0)
        detokenizer = Detokenizer(codec.tokenizer, [], skip_special_tokens=False)
        for token, raw in zip(token_ids, [None, *scores], strict=True):
            echo.logprobs.append(describe_position(codec, token, raw, max(offset, 0)))
            offset += len(detokenizer.add(token))
    return echo


def _describe(codec: TextCodec, token: int, logprob: float | None) -> gateway_pb2.TokenLogprob:
    utf8 = codec.token_bytes(token)
    text = utf8.decode(errors="replace")
    return gateway_pb2.TokenLogprob(token_id=token, logprob=logprob, text=text, utf8=utf8)
