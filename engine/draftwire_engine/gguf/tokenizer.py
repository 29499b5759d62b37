"""Rebuilds a tokenizer, its chat templates and its generation config from a GGUF's metadata.

transformers' own converter does not know how SmolLM2, Granite, GLM, DeepSeek or Kimi split text,
and leaves out NFC, `ignore_merges` and DeepSeek's special tokens.
"""

import logging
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

logger = logging.getLogger(__name__)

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
    # For older files, which do not say.
    adds_bos: bool = False
    is_nfc: bool = False


# By `tokenizer.ggml.pre`, the name that llama.cpp gives to a way of splitting text.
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
# A file seldom names every token that ends a turn, so llama.cpp too goes by their text.
_TURN_ENDS = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<turn|>", "<|tool_response>"),  # Gemma 4
    *("<|return|>", "<|call|>"),  # gpt-oss
    *("<｜end▁of▁sentence｜>", "[EOS]", "[EOT]", "[e~["),  # DeepSeek, Kimi and MiniMax
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_LEARNED = (TokenType.NORMAL, TokenType.BYTE)


def build_tokenizer(metadata: dict[str, Any]) -> TokenizersBackend | None:
    keys = _under("tokenizer.ggml.", metadata)
    if keys.get("model", "none") in ("none", "no_vocab"):
        return None
    for name in filter(keys.get, _UNSUPPORTED):
        raise ValueError(f"it uses tokenizer.ggml.{name}, which draftwire does not support")
    tokens, kinds = keys["tokens"], _kinds(keys)
    # Tokens after the last learned one were added later. The original keeps those out of its
    # model, and so out of its fingerprint. Gemma's model has them all.
    size = 1 + max(index for index, kind in enumerate(kinds) if kind in _LEARNED)
    size = len(tokens) if keys["model"] == "gemma4" else size
    backend, adds_bos = _backend(keys, {token: index for index, token in enumerate(tokens[:size])})

    # Padding is left out, except where it keeps a later token at its id.
    end = 1 + max(index for index, kind in enumerate(kinds) if kind != TokenType.UNUSED)
    backend.add_tokens(
        [
            AddedToken(tokens[index], special=kind != TokenType.USER_DEFINED, normalized=False)
            for index, kind in enumerate(kinds[:end])
            if index >= size or kind not in (*_LEARNED, TokenType.UNUSED)
        ]
    )
    if backend.get_vocab_size() != max(size, end):
        raise ValueError("its vocabulary has a token twice")

    ids = {role: keys[key] for role, name in _ROLES.items() if (key := f"{name}_token_id") in keys}
    before = ["bos"] if keys.get("add_bos_token", adds_bos) and "bos" in ids else []
    after = ["eos"] if keys.get("add_eos_token") and "eos" in ids else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": x, "ids": [ids[x]], "tokens": [tokens[ids[x]]]} for x in before + after
        ],
    )
    templates = _under("tokenizer.chat_template.", metadata)
    if "tokenizer.chat_template" in metadata:
        templates["default"] = metadata["tokenizer.chat_template"]
    return TokenizersBackend(
        tokenizer_object=backend,
        chat_template=templates or None,
        **{f"{role}_token": tokens[index] for role, index in ids.items()},
    )


def generation_config(metadata: dict[str, Any]) -> GenerationConfig:
    keys, sampling = _under("tokenizer.ggml.", metadata), _under("general.sampling.", metadata)
    ends = [keys[key] for role in ("eos", "eot", "eom") if (key := f"{role}_token_id") in keys]
    listed = enumerate(zip(keys.get("tokens", ()), _kinds(keys), strict=True))
    ends += [index for index, (x, kind) in listed if x in _TURN_ENDS and kind not in _LEARNED]
    for name in sorted(sampling.keys() - _SAMPLING.keys()):
        logger.warning("general.sampling.%s in the GGUF is not applied", name)
    return GenerationConfig(
        eos_token_id=list(dict.fromkeys(ends)),
        suppress_tokens=keys.get("suppress_tokens"),
        do_sample=bool(sampling.keys() & {"temp", "top_k", "top_p", "min_p"}),
        **{ours: sampling[name] for name, ours in _SAMPLING.items() if name in sampling},
    )


def _under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}


def _kinds(keys: dict[str, Any]) -> list[int]:
    return keys.get("token_type") or [TokenType.NORMAL] * len(keys.get("tokens", ()))


def _backend(keys: dict[str, Any], vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Also whether it adds BOS where the file does not say."""
    match keys["model"]:
        case "gpt2":
            if (name := keys.get("pre", "unnamed")) not in _BYTE_LEVEL:
                raise ValueError(
                    f"its tokenizer.ggml.pre is {name}; draftwire knows {', '.join(_BYTE_LEVEL)}"
                )
            return _byte_level(keys, vocabulary, _BYTE_LEVEL[name]), _BYTE_LEVEL[name].adds_bos
        case "llama":
            merges = _merges_by_score(keys, vocabulary)
            return _sentencepiece(
                keys, vocabulary, merges, keys.get("add_space_prefix", True)
            ), True
        case "gemma4":
            return _sentencepiece(keys, vocabulary, _merges(keys), adds_space=False), True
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
    keys: dict[str, Any],
    vocabulary: dict[str, int],
    merges: list[tuple[str, str]],
    adds_space: bool,
) -> Tokenizer:
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    backend = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    if adds_space and (scheme := keys.get("metaspace.prepend_scheme")):
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return backend


def _merges(keys: dict[str, Any]) -> list[tuple[str, str]]:
    if "merges" not in keys:
        raise ValueError("it has no tokenizer.ggml.merges")
    return [(left, right) for left, _, right in (each.partition(" ") for each in keys["merges"])]


def _merges_by_score(keys: dict[str, Any], vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece merges the pair that makes the token with the highest score."""
    kinds, scores = _kinds(keys), keys.get("scores") or [0] * len(vocabulary)
    learned = {x: index for x, index in vocabulary.items() if kinds[index] == TokenType.NORMAL}
    # A vocabulary converted from a tokenizer.json has no scores, but is in their order.
    has_scores = len({scores[index] for index in learned.values()}) > 1
    ranked = {x: scores[index] if has_scores else -index for x, index in learned.items()}
    return list(generate_merges(learned, ranked))
