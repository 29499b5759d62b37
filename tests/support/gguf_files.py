"""Writes small models as GGUF, in the way of llama.cpp's convert_hf_to_gguf.py."""

import json
import re

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.support.checkpoints import CHAT_TEMPLATE, EOS, VOCAB_SIZE, train_tokenizer

# Every width is whole blocks of 32.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_RENAMED = {
    r"layer_scalar|sinks": r"\g<0>.weight",
    r"e_score_correction_bias": "e_score_correction.bias",
    r"model.layers.(\d+).*experts.(gate_up|down)_proj$": r"blk.\1.ffn_\2_exps.weight",
    r"model.layers.(\d+).router.scale": r"blk.\1.ffn_gate_inp.scale",
    r"model.layers.(\d+).router.per_expert_scale": r"blk.\1.ffn_down_exps.scale",
    r"block_sparse_moe.router.weight": "mlp.gate.weight",
}


def vocabulary_keys(tokenizer=None, pre="gpt-2", size=VOCAB_SIZE):
    """Of a byte-level tokenizer."""
    tokenizer = tokenizer or train_tokenizer()
    added, tokens = tokenizer.get_added_tokens_decoder(), [*map(tokenizer.id_to_token, range(size))]
    kinds = [TokenType.UNUSED if each is None else TokenType.NORMAL for each in tokens]
    for index, each in added.items():
        kinds[index] = TokenType.CONTROL if each.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [each or f"[PAD{i}]" for i, each in enumerate(tokens)],
        "tokenizer.ggml.token_type": [*map(int, kinds)],
        "tokenizer.ggml.merges": [" ".join(each) for each in merges],
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def convert(model, architecture, kind=Type.Q8_0):
    """Returns the metadata and the tensors, and rounds the model's weights to what those hold."""
    config = model.config.to_dict()
    keys = {f"{architecture}.{key}": config[name] for key, name in _KEYS.items() if name in config}
    keys[f"{architecture}.rope.freq_base"] = float(config["rope_parameters"].get("rope_theta", 1e6))
    [number] = (each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, weight in model.state_dict().items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        stored = table.get_name(name, (".weight", ".bias")) or name
        is_matrix = weight.ndim > 1 and "gate_inp" not in stored
        own = kind if is_matrix else Type.F32
        data = gguf.quantize(weight.numpy().copy(), own)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, own)))
        if architecture.startswith(("llama", "granite")) and re.search("attn_[qk]", stored):
            halves = data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if "gate_up_exps" in stored and architecture != "gemma4":
            half = data.shape[1] // 2
            tensors[stored.replace("gate_up", "gate")] = data[:, :half].copy(), own
            stored, data = stored.replace("gate_up", "up"), data[:, half:].copy()
        tensors[stored] = data, own
    return {"general.architecture": architecture} | keys | vocabulary_keys(), tensors


def write(path, keys, tensors, **options):
    """A key or a tensor of None is left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
