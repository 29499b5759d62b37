"""Detokenizing, stops and limits, without a model."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from draftwire.v1.gateway_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from draftwire.v1.target_pb2 import TextConfig
from draftwire_gateway.outputs.detokenizer import Detokenizer
from draftwire_gateway.outputs.processor import OutputProcessor
from draftwire_gateway.outputs.stops import StopScanner
from draftwire_gateway.request import Request
from draftwire_gateway.tokenizer import TextCodec
from tests.support.checkpoints import train_tokenizer
from tests.support.engines import GREEDY

BYTES = train_tokenizer()
CODEC = TextCodec(TextConfig(tokenizer_json=BYTES.to_str(), eos_token_ids=[0]), 512, 330)


def sentencepiece_style():
    pieces = ["▁a", "▁b", "c", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def streamed(tokenizer, prompt, token_ids):
    detokenizer = Detokenizer(tokenizer, prompt)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()


def test_any_bytes_stream_to_the_text_that_decoding_them_whole_gives():
    rng = random.Random(0)
    for _ in range(300):
        prompt, token_ids = BYTES.encode("hi ").ids, rng.choices(range(330), k=rng.randint(1, 20))
        assert streamed(BYTES, prompt, token_ids) == BYTES.decode(token_ids)


def test_characters_are_held_until_whole_and_the_prompt_is_never_repeated():
    detokenizer, wave = Detokenizer(BYTES, []), BYTES.encode("🌊").ids
    assert [detokenizer.add(token) for token in wave] == ["", "", "", "🌊"]
    fox = BYTES.encode(" fox").ids
    assert streamed(BYTES, [*fox, *wave[:2]], fox) == " fox"
    assert streamed(BYTES, [*wave, *fox], wave) == "🌊"


def test_a_leading_space_survives_and_an_invalid_byte_spoils_only_itself():
    tokenizer, byte = sentencepiece_style(), lambda value: 3 + value
    assert streamed(tokenizer, [0], [1, 2]) == " bc"
    assert streamed(tokenizer, [0], [byte(10), byte(0xE2), 1, 0, 2]) == "\n\ufffd b ac"


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_the_prompts_text_and_the_completion_make_the_text_of_all_their_tokens(style):
    tokenizer, rng = (
        sentencepiece_style() if style != "bytes" else train_tokenizer(),
        random.Random(0),
    )
    tokenizer.add_special_tokens(["<s>"])
    words = [[token] for token in (0, 1, 2, tokenizer.token_to_id("<s>"), 9999)]
    words += [tokenizer.encode(text).ids for text in ("灯台", "🌊", "é", "\n", "\ufffd")]
    for _ in range(1000):
        prompt, answer = (
            [t for w in rng.choices(words, k=rng.randint(1, 6)) for t in w] for _ in "ab"
        )
        whole = tokenizer.decode(prompt + answer)
        assert tokenizer.decode(prompt) + streamed(tokenizer, prompt, answer) == whole


@pytest.mark.parametrize(
    "text", [b"\xef\xbf\xbd", b"\xe2", b""], ids=["U+FFFD", "lead bytes", "unknown"]
)
def test_a_run_of_tokens_without_clean_text_is_never_held_back(text):
    tokenizer = sentencepiece_style()
    unit = [3 + byte for byte in text] or [9999]
    detokenizer = Detokenizer(tokenizer, [0])
    # Decoding it all again for each token would take hours.
    emitted = "".join(map(detokenizer.add, unit * 100_000))
    assert len(emitted) >= 99_999 * bool(text)


def test_scanning_in_pieces_finds_what_searching_the_whole_text_finds():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab", k=12))
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 6))) for _ in range(2)]
        scanner, out, seen = StopScanner(stops), "", 0
        while seen < len(text) and not scanner.stopped:
            piece = text[seen : seen + rng.randint(1, 4)]
            out, seen = out + scanner.feed(piece), seen + len(piece)
        found = [text[:seen].find(stop) for stop in stops if stop in text[:seen]]
        assert out + scanner.flush() == text[: min(found, default=len(text))]


FOX = BYTES.encode("the quick brown fox jumps").ids


@pytest.mark.parametrize(
    ("options", "text", "emitted", "reason"),
    [
        ({"max_tokens": 2}, "the quick", 2, FINISH_REASON_LENGTH),
        ({"max_tokens": 2, "stop_strings": ("quick!",)}, "the quick", 2, FINISH_REASON_LENGTH),
        ({"max_tokens": 3, "stop_strings": ("ck br",)}, "the qui", 3, FINISH_REASON_STOP),
        (
            {"max_tokens": 5, "stop_strings": (" ",), "min_tokens": 2},
            "the quick",
            3,
            FINISH_REASON_STOP,
        ),
        ({"max_tokens": 4, "stop_token_ids": {FOX[2]}}, "the quick", 3, FINISH_REASON_STOP),
    ],
)
def test_a_run_is_cut_at_its_first_stop(options, text, emitted, reason):
    answer = OutputProcessor(Request((1,), GREEDY, **options), CODEC)
    chunk = answer.process(FOX).chunk
    assert (chunk.text, chunk.token_ids, answer.finish_reason) == (text, FOX[:emitted], reason)
    assert chunk.drafted_tokens == emitted


def test_a_chunk_says_where_its_text_goes_and_how_much_was_drafted():
    answer = OutputProcessor(Request((1,), GREEDY, 99), CODEC)
    answer.process(FOX[:1])
    chunk = answer.process(FOX[1:4]).chunk
    assert (chunk.text, chunk.text_offset, chunk.drafted_tokens) == (" quick brown fox", 3, 2)
    assert chunk.text[: chunk.drafted_text_length] == " quick brown"
