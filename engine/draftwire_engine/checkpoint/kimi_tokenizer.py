"""Kimi's tokenizer, which its checkpoints hold as a tiktoken vocabulary and some Python code."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from draftwire_engine.checkpoint.gguf.tokenizer import KIMI_SPLIT
from draftwire_engine.checkpoint.interface import Checkpoint

_VOCABULARY_FILE = "tiktoken.model"
_RESERVED_TOKENS = 256  # This number comes from the checkpoint's code, which is never run.


def load_kimi_tokenizer(checkpoint: Checkpoint) -> TokenizersBackend | None:
    """Returns None for other models, as a tiktoken vocabulary does not say how text is split."""
    config = checkpoint.small_file("tokenizer_config.json")
    settings = json.loads(config.read_bytes()) if config else {}
    if "tokenization_kimi." not in str(settings.get("auto_map")):
        return None
    if not (vocabulary := checkpoint.fetch(_VOCABULARY_FILE)):
        return None
    tokenizer = Tokenizer(_read_bpe(vocabulary))
    split = pre_tokenizers.Split(Regex(KIMI_SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    first, named = tokenizer.get_vocab_size(), settings.get("added_tokens_decoder", {})
    for token in range(first, first + _RESERVED_TOKENS):
        entry = named.get(str(token), {"content": f"<|reserved_token_{token}|>", "special": True})
        is_special = entry.get("special", False)
        tokenizer.add_tokens([AddedToken(entry["content"], special=is_special, normalized=False)])
    template = checkpoint.small_file("chat_template.jinja")
    roles = {
        f"{role}_token": settings.get(f"{role}_token") for role in ("bos", "eos", "pad", "unk")
    }
    return TokenizersBackend(
        tokenizer_object=tokenizer,
        chat_template=template.read_text("utf-8") if template else settings.get("chat_template"),
        **{
            name: each["content"] if isinstance(each, dict) else each
            for name, each in roles.items()
        },
    )


def _read_bpe(path: Path) -> models.BPE:
    """tiktoken joins any two tokens that spell a third, and the lowest id first."""
    letters = bytes_to_unicode()
    ids = {
        "".join(letters[byte] for byte in base64.b64decode(token)): int(rank)
        for token, rank in map(bytes.split, filter(None, path.read_bytes().splitlines()))
    }
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return models.BPE(ids, merges, ignore_merges=True)
