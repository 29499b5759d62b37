"""Small random checkpoints, saved by transformers itself."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 330
EOS = 0
CORPUS = "the quick brown fox jumps over the lazy dog, and then the slow green turtle walks home"
CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots: ' + m.content) }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "[assistant]{{ opening }}"
)


def train_tokenizer(corpus=CORPUS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return tokenizer


def random_llama(**overrides):
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 24,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings | overrides)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    # With a logit of zero among hundreds of random ones, answers end only where a test says.
    if not model.config.tie_word_embeddings:
        model.lm_head.weight[EOS] = 0
    return model


def blurred(model):
    """A draft that agrees with `model` often, but not always."""
    torch.manual_seed(1)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.01
    return model


def save(model, folder, *, corpus=CORPUS, dtype=torch.bfloat16, **save_options):
    model.to(dtype).save_pretrained(folder, **save_options)
    if corpus:
        PreTrainedTokenizerFast(
            tokenizer_object=train_tokenizer(corpus), eos_token="<eos>", chat_template=CHAT_TEMPLATE
        ).save_pretrained(folder)
    return str(folder)


def with_tools(folder, markers=None):
    """A Hermes-style checkpoint, whose tags are plain text, "added" tokens or "special" ones."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=train_tokenizer(), eos_token="<eos>", chat_template=TOOL_TEMPLATE
    )
    if markers:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=markers == "special")
    tokenizer.save_pretrained(folder)
    return save(random_llama(max_position_embeddings=2048), folder, corpus=None)
