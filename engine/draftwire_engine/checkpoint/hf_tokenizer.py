"""Loads the tokenizer from a checkpoint's tokenizer files."""

from transformers import AutoTokenizer, TokenizersBackend

from draftwire_engine.checkpoint.files import VOCABULARIES
from draftwire_engine.checkpoint.interface import Checkpoint
from draftwire_engine.checkpoint.kimi_tokenizer import load_kimi_tokenizer

# Tekken, Mistral's tokenizer, reserves this many ids. Its byte-level vocabulary follows.
_TEKKEN_SPECIAL_TOKENS = 1000
_ZERO_BYTE = "\u0100"


def load_hf_tokenizer(checkpoint: Checkpoint) -> TokenizersBackend | None:
    if not any(map(checkpoint.small_file, VOCABULARIES)):
        return load_kimi_tokenizer(checkpoint)
    checkpoint.small_file("tokenizer_config.json")  # This call refuses a Git LFS pointer.
    tokenizer = _load(checkpoint, fix_mistral_regex=False)
    # Tekken was published with the wrong regex. transformers applies its fix to any large
    # tokenizer of a Mistral model, which would break one that is not Tekken.
    is_tekken = tokenizer.backend_tokenizer.token_to_id(_ZERO_BYTE) == _TEKKEN_SPECIAL_TOKENS
    return _load(checkpoint, fix_mistral_regex=True) if is_tekken else tokenizer


def _load(checkpoint: Checkpoint, *, fix_mistral_regex: bool) -> TokenizersBackend:
    tokenizer = AutoTokenizer.from_pretrained(
        checkpoint.folder,
        trust_remote_code=False,
        mistral_format=False,  # Otherwise transformers would use mistral-common if it is installed.
        fix_mistral_regex=fix_mistral_regex,
    )
    if not isinstance(tokenizer, TokenizersBackend):
        raise TypeError(f"{type(tokenizer).__name__} has no form in the tokenizers library")
    return tokenizer
