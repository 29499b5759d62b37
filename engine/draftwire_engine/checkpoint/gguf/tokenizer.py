"""Rebuilds a tokenizer, its chat templates and its generation config from a GGUF's metadata.

transformers' own converter does not know how SmolLM2, Granite, GLM, DeepSeek or Kimi split text,
and leaves out NFC, `ignore_merges` and DeepSeek's special tokens.
"""

import re
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import GenerationConfig, TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from draftwire_engine.checkpoint.gguf.vocabulary import LEARNED, Vocabulary, under
from draftwire_engine.unsupported import refuse_if, warn_of_unknown

_SPACE = "\u2581"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _cased_words(suffix: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGITS}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace(_DIGITS, _DIGIT)
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_TEKKEN = rf"{_cased_words()}|{_DIGIT}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O = rf"{_cased_words(_SUFFIX + '?')}|{_DIGITS}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_NOT_HAN = (each[:-1] + r"&&[^\p{Han}]]" for each in (_UPPER, _LOWER))
_KIMI_WORDS = _cased_words(_SUFFIX + "?", *_NOT_HAN)
KIMI_SPLIT = rf"\p{{Han}}+|{_KIMI_WORDS}|{_DIGITS}|{_SIGNS}[\r\n]*|{_BLANKS}"
_CJK = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK3 = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _BLANKS
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)


class _ByteLevel(NamedTuple):
    splits: tuple[str, ...]
    ignore_merges: bool = False
    # This default applies to older files, which do not say whether to add BOS.
    adds_bos: bool = False
    is_nfc: bool = False


# The keys are values of `tokenizer.ggml.pre`, llama.cpp's name for a way of splitting text.
_BYTE_LEVEL = {
    name: rules
    for names, rules in {
        "gpt-2": _ByteLevel((_GPT2,)),
        "smollm refact starcoder": _ByteLevel((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3": _ByteLevel((_LLAMA3,), ignore_merges=True, adds_bos=True),
        "dbrx smaug-bpe chatglm-bpe": _ByteLevel((_LLAMA3,)),
        "glm4 glm5": _ByteLevel((_LLAMA3,), ignore_merges=True),
        "qwen2 deepseek-r1-qwen": _ByteLevel((_QWEN2,), is_nfc=True),
        "qwen35": _ByteLevel((_QWEN35,), is_nfc=True),
        "tekken pixtral": _ByteLevel((_TEKKEN,), ignore_merges=True, adds_bos=True),
        "gpt-4o minimax-m2": _ByteLevel((_GPT4O,)),
        "deepseek-v3": _ByteLevel((_DIGITS, _CJK, _DEEPSEEK3)),
        "deepseek-coder": _ByteLevel(_DEEPSEEK_CODER),
        "kimi-k2": _ByteLevel((KIMI_SPLIT,), ignore_merges=True),
    }.items()
    for name in names.split()
}
_UNSUPPORTED = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_KNOWN = {
    *_UNSUPPORTED,
    *("model", "pre", "tokens", "token_type", "scores", "merges", "normalizer.nfc"),
    *("add_space_prefix", "metaspace.prepend_scheme", "eos_token_ids", "suppress_tokens"),
    *("add_bos_token", "add_eos_token"),
    # These concern encoders, or a tidying of decoded text that the gateway never does.
    *("add_sep_token", "token_type_count", "clean_spaces"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_OTHER_SAMPLING = (
    *("mirostat", "mirostat_tau", "mirostat_eta", "xtc_probability", "xtc_threshold"),
    *("penalty_last_n", "sequence"),
)


class _GgufTokenizer(TokenizersBackend):
    """Keeps its backend as transformers' own subclasses do. A `tokenizer_object` would be copied,
    which takes longer than building it."""

    def __init__(self, backend: Tokenizer, **settings: Any) -> None:
        self._tokenizer = backend
        super().__init__(**settings)  # type: ignore[no-untyped-call]


def build_tokenizer(metadata: dict[str, Any]) -> TokenizersBackend | None:
    vocabulary = Vocabulary(metadata)
    keys, tokens, kinds = vocabulary.keys, vocabulary.tokens, vocabulary.kinds
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    for name in _UNSUPPORTED:
        refuse_if(f"tokenizer.ggml.{name}", keys.get(name))
    if not tokens:
        raise ValueError("it has no tokenizer.ggml.tokens")
    roles = {key for key in keys if key.endswith("_token_id")}
    warn_of_unknown("the GGUF's tokenizer.ggml", keys, _KNOWN | roles)
    # Tokens after the last learned one were added later. The original keeps those out of its
    # model, and so out of its fingerprint. Gemma's model has them all.
    size = 1 + max(index for index, kind in enumerate(kinds) if kind in LEARNED)
    size = len(tokens) if keys["model"] == "gemma4" else size
    backend, adds_bos = _backend(
        vocabulary, {token: index for index, token in enumerate(tokens[:size])}
    )

    # The converter takes SmolLM3's tokenizer for Smaug's, from which it differs only in this.
    if metadata.get("general.architecture") == "smollm3" and keys.get("pre") == "smaug-bpe":
        backend.model.ignore_merges = True

    # Padding is left out, except where it keeps a later token at its id.
    end = 1 + max(index for index, kind in enumerate(kinds) if kind != TokenType.UNUSED)
    # A file has no place for a token's `rstrip`, so llama.cpp too knows Phi-3's by its name.
    strips = bool(re.search("phi-?3", metadata.get("general.name", ""), re.IGNORECASE))
    backend.add_tokens(
        [
            AddedToken(
                tokens[index],
                special=kind != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and tokens[index] not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for index, kind in enumerate(kinds[:end])
            if index >= size or kind not in (*LEARNED, TokenType.UNUSED)
        ]
    )
    if backend.get_vocab_size() != max(size, end):
        raise ValueError("its vocabulary has a token twice")

    ids = {role: x for role, name in _ROLES.items() if (x := vocabulary.id_of(name)) is not None}
    before = ["bos"] if adds_bos and "bos" in ids else []
    after = ["eos"] if keys.get("add_eos_token") and "eos" in ids else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in before + after
        ],
    )
    templates = under("tokenizer.chat_template.", metadata)
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata["tokenizer.chat_template"]
    return _GgufTokenizer(
        backend,
        chat_template=templates or None,
        **{f"{role}_token": tokens[index] for role, index in ids.items()},
    )


def generation_config(metadata: dict[str, Any]) -> GenerationConfig:
    vocabulary, sampling = Vocabulary(metadata), under("general.sampling.", metadata)
    if sampling.get("penalty_last_n") == 0:  # It turns the penalty off.
        sampling = {key: x for key, x in sampling.items() if not key.startswith("penalty_")}
    warn_of_unknown("general.sampling in the GGUF", sampling, {*_SAMPLING, *_OTHER_SAMPLING})
    return GenerationConfig(
        eos_token_id=vocabulary.turn_ends(),
        suppress_tokens=vocabulary.within(vocabulary.keys.get("suppress_tokens", [])) or None,
        do_sample=bool(sampling.keys() & {"temp", "top_k", "top_p", "min_p"}),
        **{ours: sampling[name] for name, ours in _SAMPLING.items() if name in sampling},
        **{f"general.sampling.{name}": sampling[name] for name in _unsupported(sampling)},
    )


def _unsupported(sampling: dict[str, Any]) -> list[str]:
    """Finds the settings that change what llama.cpp samples, which a target must refuse."""
    is_sampled, is_penalized = sampling.get("temp", 1) > 0, sampling.get("penalty_repeat", 1) != 1
    has_xtc = sampling.get("xtc_probability", 0) > 0 and sampling.get("xtc_threshold", 0) <= 0.5
    acts = {
        "mirostat": is_sampled and sampling.get("mirostat"),
        "xtc_probability": is_sampled and has_xtc,
        "sequence": is_sampled and sampling.get("sequence"),
        "penalty_last_n": is_penalized and sampling.get("penalty_last_n", -1) > 0,
    }
    return [name for name, is_active in acts.items() if is_active]


def _backend(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns the tokenizer, and whether it adds BOS."""
    keys, scheme = vocabulary.keys, vocabulary.keys.get("metaspace.prepend_scheme")
    match keys["model"]:
        case "gpt2":
            if (name := keys.get("pre", "unnamed")) not in _BYTE_LEVEL:
                raise ValueError(
                    f"its tokenizer.ggml.pre is {name}; draftwire knows {', '.join(_BYTE_LEVEL)}"
                )
            prepends = scheme not in (None, "never")
            refuse_if("tokenizer.ggml.metaspace.prepend_scheme with byte-level BPE", prepends)
            rules = _BYTE_LEVEL[name]
            return _byte_level(keys, ids, rules), keys.get("add_bos_token", rules.adds_bos)
        case "llama":
            scheme = scheme if keys.get("add_space_prefix", True) else "never"
            backend = _sentencepiece(vocabulary, ids, _merges_by_score(vocabulary, ids), scheme)
            return backend, keys.get("add_bos_token", True)
        case "gemma4":  # It needs BOS, and llama.cpp overrules the early files that say otherwise.
            return _sentencepiece(vocabulary, ids, _merges(keys), scheme or "never"), True
    raise ValueError(
        f"its tokenizer.ggml.model is {keys['model']}; draftwire knows gpt2, llama and gemma4"
    )


def _byte_level(keys: dict[str, Any], vocabulary: dict[str, int], rules: _ByteLevel) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocabulary, _merges(keys), ignore_merges=rules.ignore_merges))
    if keys.get("normalizer.nfc", rules.is_nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in rules.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    vocabulary: Vocabulary, ids: dict[str, int], merges: list[tuple[str, str]], scheme: str | None
) -> Tokenizer:
    """`scheme` is Metaspace's. Without one, a space goes before each run of text."""
    unknown = vocabulary.tokens[vocabulary.id_of("unknown") or 0]
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    adds_space = scheme != "never"
    changes: list[normalizers.Normalizer] = []
    if vocabulary.keys.get("normalizer.nfc"):
        changes.append(normalizers.NFC())
    if scheme and adds_space:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    else:
        changes += [normalizers.Prepend(_SPACE)] * adds_space + [normalizers.Replace(" ", _SPACE)]
    if changes:
        backend.normalizer = normalizers.Sequence(changes)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return backend


def _merges(keys: dict[str, Any]) -> list[tuple[str, str]]:
    if "merges" not in keys:
        raise ValueError("it has no tokenizer.ggml.merges")
    return [(left, right) for left, _, right in (each.partition(" ") for each in keys["merges"])]


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece merges the pair that makes the token with the highest score."""
    kinds, scores = vocabulary.kinds, vocabulary.keys.get("scores") or [0] * len(ids)
    learned = {x: index for x, index in ids.items() if kinds[index] == TokenType.NORMAL}
    # A vocabulary converted from a tokenizer.json has no scores, but is in their order.
    has_scores = len({scores[index] for index in learned.values()}) > 1
    ranked = {x: scores[index] if has_scores else -index for x, index in learned.items()}
    return list(generate_merges(learned, ranked))
