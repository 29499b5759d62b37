"""A GGUF's tokenizer, against the one that it was converted from."""

import pytest
from gguf import TokenType
from tokenizers import AddedToken
from transformers import LlamaTokenizer, Qwen2Tokenizer, TokenizersBackend

from draftwire.errors import StartupError
from draftwire_engine.checkpoint.gguf.tokenizer import build_tokenizer, generation_config
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import fingerprint, load_tokenizer, read_text_config
from draftwire_target.startup.text_overrides import override_generation
from tests.support.checkpoints import CHAT_TEMPLATE, SMOL, random_llama, save, train_tokenizer
from tests.support.gguf_files import SIZES, convert, vocabulary_keys, write

TEXT = "I'LL  pay 12345.67\r\n\n\tfor the cafe\u0301, 你好 🦙 <think><|im_end|> x=f(y)   "


def assert_same(ours, original):
    ids = ours(TEXT).input_ids
    assert ids == original(TEXT).input_ids
    for skips in (False, True):
        assert ours.decode(ids, skip_special_tokens=skips) == original.decode(
            ids, skip_special_tokens=skips
        )
    assert fingerprint(ours) == fingerprint(original)


@pytest.mark.slow
def test_smollm2():
    original = load_tokenizer(open_checkpoint(SMOL))
    keys = vocabulary_keys(original.backend_tokenizer, "smollm", len(original))
    assert_same(build_tokenizer(keys), original)


def test_qwen_whose_added_tokens_follow_its_vocabulary():
    keys = vocabulary_keys(learned := train_tokenizer(TEXT * 2))
    merges = [tuple(each.split()) for each in keys["tokenizer.ggml.merges"]]
    tokens = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<eos>")
    original = Qwen2Tokenizer(vocab=learned.get_vocab(), merges=merges, **tokens)
    original.add_tokens([AddedToken("<|im_end|>", special=True), "<think>"])
    ours = build_tokenizer(vocabulary_keys(original.backend_tokenizer, "qwen2", 400))
    assert_same(ours, original)
    assert len(ours) == len(original)


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece(has_scores):
    pieces = ["he", "▁t", "▁the", "or", "▁f", "▁for", "th", *"▁theforI"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{each:02X}>" for each in range(256)), *pieces]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": kinds + [TokenType.NORMAL] * len(pieces),
        "scores": [-index * has_scores for index in range(len(tokens))],
        "bos_token_id": 1,
    }
    merges = [tuple(each.split()) for each in ("h e", "▁ t", "▁t he", "o r", "▁ f", "▁f or", "t h")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    original = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)
    assert_same(build_tokenizer({f"tokenizer.ggml.{k}": x for k, x in keys.items()}), original)


@pytest.mark.parametrize(
    ("pre", "flag", "expected"),
    [("llama-bpe", None, [0]), ("llama-bpe", False, []), ("qwen2", None, []), ("qwen2", True, [0])],
)
def test_bos_is_added_as_llama_cpp_adds_it(pre, flag, expected):
    keys = vocabulary_keys(pre=pre) | {"tokenizer.ggml.bos_token_id": 0}
    keys |= {} if flag is None else {"tokenizer.ggml.add_bos_token": flag}
    assert build_tokenizer(keys)("").input_ids == expected


@pytest.mark.parametrize(("architecture", "expected"), [("smollm3", [2]), ("llama", [0, 1])])
def test_smollm3_takes_a_whole_word_that_no_merge_makes(architecture, expected):
    keys = {"model": "gpt2", "pre": "smaug-bpe", "tokens": ["a", "b", "ab"], "merges": []}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    tokenizer = build_tokenizer(metadata | {"general.architecture": architecture})
    assert tokenizer.encode("ab") == expected


def test_a_turn_ends_at_the_tokens_that_end_one():
    tokenizer = train_tokenizer()
    size = tokenizer.get_vocab_size()
    tokenizer.add_special_tokens(["<|end|>", "<|return|>", "<|user|>", "<|call|>"])
    keys = vocabulary_keys(tokenizer, size=size + 4) | {"tokenizer.ggml.eot_token_id": size + 2}
    assert sorted(generation_config(keys).eos_token_id) == [0, size + 1, size + 2, size + 3]


def pieces(*added, **keys):
    """A SentencePiece vocabulary, whose keys name no token."""
    learned = ["▁", "e", "\u00e9", "\u0301"]
    kinds = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.NORMAL] * len(learned)]
    own = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *learned, *added],
        "token_type": kinds + [TokenType.CONTROL] * len(added),
        "merges": [],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (own | keys).items()}


GEMMA = {"model": "gemma4", "bos_token_id": 1}


@pytest.mark.parametrize(
    ("keys", "text", "expected"),
    [
        ({}, "e", [1, 3, 4]),
        ({"bos_token_id": 2**32 - 1, "padding_token_id": 99}, "e", [1, 3, 4]),
        ({"add_eos_token": True, "add_bos_token": False}, "e", [3, 4, 2]),
        ({}, "e\u0301", [1, 3, 4, 6]),
        ({"normalizer.nfc": True}, "e\u0301", [1, 3, 5]),
        ({"normalizer.nfc": True, "metaspace.prepend_scheme": "first"}, "e\u0301", [1, 3, 5]),
        (GEMMA | {"add_bos_token": False}, "e", [1, 4]),
        (GEMMA | {"metaspace.prepend_scheme": "first"}, "e<s>e", [1, 3, 4, 1, 4]),
    ],
)
def test_the_defaults_and_settings_of_sentencepiece(keys, text, expected):
    assert build_tokenizer(pieces(**keys))(text).input_ids == expected


def test_a_space_that_was_never_added_is_not_stripped():
    tokenizer = build_tokenizer(pieces(**{"metaspace.prepend_scheme": "never"}))
    assert tokenizer.decode(tokenizer(" e", add_special_tokens=False).input_ids) == " e"


def test_the_markers_of_phi_3_take_the_blanks_after_them():
    keys = pieces("<|user|>", add_bos_token=False, add_space_prefix=False)
    assert build_tokenizer(keys)("<|user|> e").input_ids == [7, 3, 4]
    assert build_tokenizer(keys | {"general.name": "Phi-3 mini"})("<|user|> e").input_ids == [7, 4]


@pytest.mark.parametrize(
    ("added", "keys", "expected"),
    [
        (["<|end|>", "<end_of_turn>", "<|user|>"], {}, {2, 7, 8}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {2, 8, 9}),
        (["<eos>", "<|tool_response>"], GEMMA, {7, 8}),
        (["<a>", "<b>", "<c>"], {"fim_sep_token_id": 7, "eos_token_ids": [8]}, {2, 7, 8}),
        (["<|im_end|>"], {"token_type": [TokenType.NORMAL] * 8}, {2, 7}),
    ],
)
def test_the_tokens_that_end_a_turn(added, keys, expected):
    assert set(generation_config(pieces(*added, **keys)).eos_token_id) == expected


def test_an_end_of_turn_with_the_wrong_type_is_still_one_token():
    keys = pieces("<|im_end|>", token_type=[TokenType.NORMAL] * 8, add_bos_token=False)
    assert build_tokenizer(keys)("<|im_end|>").input_ids == [7]


def test_settings_that_llama_cpp_drops_are_dropped():
    sampling = {"general.sampling.penalty_repeat": 1.3, "general.sampling.penalty_last_n": 0}
    config = generation_config(pieces(suppress_tokens=[-1, 4, 7]) | sampling)
    assert (config.suppress_tokens, config.repetition_penalty) == ([4], None)


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"mirostat": 2, "mirostat_tau": 4.0}, "mirostat"),
        ({"xtc_probability": 0.5}, "xtc_probability"),
        ({"sequence": "temperature;top_k"}, "sequence"),
        ({"penalty_repeat": 1.1, "penalty_last_n": 64}, "penalty_last_n"),
        ({"mirostat": 0, "xtc_probability": 0.0, "penalty_last_n": 64}, None),
        ({"xtc_probability": 0.5, "xtc_threshold": 1.0}, None),
        ({"penalty_repeat": 1.1, "penalty_last_n": -1}, None),
    ],
)
def test_a_sampler_that_cannot_be_applied_is_refused(llama, tmp_path, settings, refused):
    own = {f"general.sampling.{name}": value for name, value in settings.items()}
    text = read_text_config(
        open_checkpoint(write(tmp_path / "x.gguf", llama[0] | own, llama[1])), None
    )
    if refused:
        with pytest.raises(StartupError, match=f"cannot apply general.sampling.{refused}"):
            override_generation(text, "auto", {})
    override_generation(text, "auto", {f"general.sampling.{refused}": None} if refused else {})


def test_an_unknown_key_of_the_tokenizer_is_named(caplog):
    build_tokenizer(pieces(fold_digits=True, mask_token_id=1))
    assert "fold_digits" in caplog.text
    assert "mask_token_id" not in caplog.text


def test_templates_and_sampling_come_from_the_file(llama, tmp_path):
    own = {"tokenizer.chat_template.tool_use": "{{ tools }}", "general.sampling.temp": 0.5}
    checkpoint = open_checkpoint(write(tmp_path / "x.gguf", llama[0] | own, llama[1]))
    text = read_text_config(checkpoint, tokenizer := load_tokenizer(checkpoint))
    assert isinstance(tokenizer, TokenizersBackend)
    assert (text.chat_template, text.tool_use_template) == (CHAT_TEMPLATE, "{{ tools }}")
    assert text.special_tokens["eos_token"] == "<eos>"
    assert text.default_sampling.temperature == 0.5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("pre", "viking"),
        ("model", "bert"),
        ("normalizer.lowercase", True),
        ("metaspace.prepend_scheme", "first"),
    ],
)
def test_an_unknown_tokenizer_is_refused(llama, tmp_path, key, value):
    path = write(tmp_path / "x.gguf", llama[0] | {f"tokenizer.ggml.{key}": value}, llama[1])
    with pytest.raises(StartupError, match=f"tokenizer of .*tokenizer.ggml.{key}"):
        load_tokenizer(open_checkpoint(path))


def test_a_gguf_and_safetensors_draft_for_each_other(services, tmp_path):
    path = write(tmp_path / "x.gguf", *convert(model := random_llama(**SIZES), "llama"))
    folder, messages = save(model, tmp_path / "original"), [{"role": "user", "content": "the fox"}]
    for target, draft in ((path, folder), (folder, path)):
        client = services.gateway(
            services.target(target), services.draft(draft), num_speculative_tokens=3
        )
        plain, ours = (
            client.generate(messages, max_tokens=12, num_speculative_tokens=each).wait()
            for each in (0, 3)
        )
        assert ours.token_ids == plain.token_ids
        assert ours.finish.speculation.accepted_draft_tokens > 3
