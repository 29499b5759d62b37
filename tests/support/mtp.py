"""Small random checkpoints with an MTP layer in the published names, and transformers' drafts."""

import re
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import MTPCandidateGenerator

from tests.support.checkpoints import FULL, edit_json, edit_tensors, random_family, save
from tests.support.gguf_files import convert, write

LENGTHS = [9, 10, 13, 34, 38]
_QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc")
_DEEPSEEK = [f"model.layers.2.{each}" for each in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]


def with_mtp(family, folder, /, **overrides):
    """A model of two layers. Its MTP layer has the weights of the second, shuffled."""
    is_qwen, folder = family.startswith("qwen"), Path(folder)
    kinds = {"layer_types": ["linear_attention", FULL]} if is_qwen else {}
    if family == "qwen3-next":
        kinds["mlp_only_layers"] = []
    if family == "glm-5":  # The last layer's tensors must include an indexer's.
        kinds["indexer_types"] = ["full", "full"]
    model = random_family(family, num_hidden_layers=2, **kinds | overrides)
    save(model, folder)
    torch.manual_seed(1)
    hidden, prefix = model.config.hidden_size, "mtp.layers.0." if is_qwen else "model.layers.2."
    tensors = {
        name.replace("model.layers.1.", prefix): each.flatten()[
            torch.randperm(each.numel())
        ].view_as(each)
        for name, each in load_file(folder / "model.safetensors").items()
        if name.startswith("model.layers.1.")
    }
    *norms, projection = _QWEN if is_qwen else _DEEPSEEK
    tensors |= {f"{each}.weight": torch.rand(hidden) + 0.5 - int(is_qwen) for each in norms}
    tensors[f"{projection}.weight"] = torch.randn(hidden, 2 * hidden) * 0.2
    if not is_qwen:  # Published files have copies here, which no engine reads.
        unread = torch.zeros_like(model.lm_head.weight)
        tensors |= {
            f"{prefix}{each}.weight": unread for each in ("embed_tokens", "shared_head.head")
        }
    edit_tensors(folder, {name: each.bfloat16() for name, each in tensors.items()})
    if family != "qwen3-next":
        count = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        edit_json(folder / "config.json", **{count: 1})
    return str(folder)


def strip_mtp(folder):
    names = load_file(Path(folder, "model.safetensors"))
    edit_tensors(folder, {name: None for name in names if re.match(r"mtp|model.layers.2", name)})
    return folder


@torch.no_grad()
def glm_as_gguf(folder):
    """The converter makes the MTP layer one more block."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, num_hidden_layers=3)
    keys, tensors = convert(model, "glm4moe", Type.F32)
    stored = load_file(Path(folder, "model.safetensors"))
    for module in _DEEPSEEK:
        name = module.removeprefix("model.layers.2.").replace(".", "_")
        weight = stored[f"{module}.weight"].float().numpy()
        tensors[f"blk.2.nextn.{name}.weight"] = weight, Type.F32
    own = {"nextn_predict_layers": 1, "rope.dimension_count": 8, "leading_dense_block_count": 1}
    own |= {"expert_count": 12, "expert_used_count": 3, "expert_feed_forward_length": 32}
    own |= {"expert_group_count": 4, "expert_group_used_count": 2, "expert_shared_count": 1}
    own |= {"expert_weights_scale": 2.5, "expert_weights_norm": True}
    keys |= {f"glm4moe.{key}": value for key, value in own.items()}
    return write(Path(folder, "model.gguf"), keys, tensors)


@torch.no_grad()
def drafts_of_transformers(folder):
    """In the form of the heads' fixtures."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # It finds the layer only by a published model's depth, and is not told of Qwen's.
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
    is_sparse = hasattr(model.config, "index_topk")
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = ["indexed_attention" if is_sparse else FULL]
    if is_sparse:
        model.config.mtp_mlp_layer_types = ["sparse"]
    generator = MTPCandidateGenerator(model, GenerationConfig(), {})
    tokens = torch.randint(1, 96, (LENGTHS[-1],), generator=torch.Generator().manual_seed(0))
    logits = torch.stack([_draft(model, generator, tokens[None, :length]) for length in LENGTHS])
    expected = {"tokens": tokens, "lengths": torch.tensor(LENGTHS), "logits": logits}
    return expected | {"drafts": logits.argmax(2)}


def _draft(model, generator, tokens):
    """transformers drafts one token with a layer. For more, its output is fed back."""
    outputs = model(tokens[:, :-1], output_hidden_states=True, use_cache=False)
    mtp, states, steps = generator.mtp_model, outputs.hidden_states[-1], []
    generator.is_main_model_prefill = True
    generator.mtp_cache = type(generator.mtp_cache)(config=mtp.config)
    positions = {"position_ids": torch.arange(tokens.shape[1])[None]}
    _, first = generator.get_candidates(tokens, positions, outputs, False, 0)
    if getattr(model.config, "index_share_for_mtp_iteration", False):  # transformers ignores it.
        [indexer] = (each for name, each in mtp.named_modules() if name.endswith(".indexer"))
        root = tokens.shape[1] - 2
        hook = indexer.register_forward_hook(
            lambda _, __, chosen: chosen[:, torch.arange(chosen.shape[1]).clamp(max=root)]
        )
    else:
        hook = None
    for _ in range(3):
        positions = torch.arange(1, tokens.shape[1])[None]
        newest = mtp.forward_layer(0, states, positions, None, input_ids=tokens[:, 1:])[:, -1:]
        steps.append(mtp.shared_head(newest)[0, 0])
        states = torch.cat([states, newest], dim=1)
        tokens = torch.cat([tokens, steps[-1].argmax().view(1, 1)], dim=1)
    if hook:
        hook.remove()
    torch.testing.assert_close(steps[0], first[0, 0], atol=1e-4, rtol=0)
    return torch.stack(steps)
