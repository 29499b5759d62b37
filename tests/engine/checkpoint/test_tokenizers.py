import json

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.checkpoint.text_config import load_tokenizer, read_text_config

TEXT = (
    "iPhone"  # Tekken splits a word before a capital; the regex that it was published with did not.
)


def mistral_folder(folder, special_tokens):
    """transformers offers its fix only for a vocabulary of over 100,000 tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), key=lambda each: each != "\u0100")
    tokens = [*(f"<{i}>" for i in range(special_tokens)), *alphabet, "iP"]
    tokens += [f"<unused{i}>" for i in range(100_000)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("i", "P")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = {"model_type": "mistral", "transformers_version": "4.43.0"}
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(str(folder))


@pytest.mark.parametrize(("special_tokens", "is_tekken"), [(1000, True), (3, False)])
def test_mistrals_regex_is_fixed_for_tekken_alone(tmp_path, special_tokens, is_tekken):
    checkpoint = mistral_folder(tmp_path, special_tokens)
    served = read_text_config(checkpoint, load_tokenizer(checkpoint)).tokenizer_json
    encoding = Tokenizer.from_str(served).encode(TEXT)
    theirs = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=is_tekken)
    assert encoding.ids == theirs.encode(TEXT)
    assert encoding.tokens[0] == ("i" if is_tekken else "iP")
