"""Small random heads, and what the libraries that saved them compute."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.checkpoints import (
    FAMILIES,
    FULL,
    SLIDING,
    VOCAB_SIZE,
    edit_json,
    edit_tensors,
    random_family,
    randomized,
    save,
)

FIXTURES = Path(__file__).parents[1] / "draft_service/fixtures"  # From scripts/heads/make-fixtures.
TARGET = str(FIXTURES / "target")
SAVED_HEADS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))
LENGTHS = [9, 10, 13, 34, 38]


def edited(name, folder, tensors=None, **fields):
    """A copy of a fixture. A tensor of None is left out."""
    folder = Path(shutil.copytree(FIXTURES / name, folder / name))
    edit_json(folder / "config.json", **fields)
    edit_tensors(folder, tensors or {})
    return str(folder)


def gemma_with_assistant(folder, *, clustered, family="gemma4-small"):
    """Returns both folders, and the assistant's greedy drafts in the form of the fixtures'."""
    target = random_family(family)
    text = target.config.to_dict() | {
        "hidden_size": 24,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, FULL, FULL],
        "global_head_dim": FAMILIES["gemma4-small"]["global_head_dim"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "use_double_wide_mlp": False,
    }
    text.pop("per_layer_config", None)
    clusters = {
        "use_ordered_embeddings": clustered,
        "num_centroids": 10,
        "centroid_intermediate_top_k": 3,
    }
    kind = text["model_type"].replace("text", "assistant")
    config = AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=64, **clusters)
    head = randomized(AutoModelForCausalLM.from_config(config))
    for name, weight in head.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=0.2)
        elif "q_norm" in name:
            weight *= 0.3
    if clustered:
        head.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE))
    folders = save(target, folder / "target"), save(head, folder / "head", corpus=None)
    target, head = (
        type(m).from_pretrained(f, dtype=torch.float32)
        for m, f in zip((target, head), folders, strict=True)
    )
    tokens = torch.randint(1, VOCAB_SIZE, (LENGTHS[-1],))
    with torch.no_grad():
        logits = torch.stack([_assist(target, head, tokens[:length]) for length in LENGTHS])
    if clustered:  # transformers gives the other clusters' tokens a score just below the lowest.
        logits[logits == logits.amin(2, keepdim=True)] = -torch.inf
    expected = {"tokens": tokens, "lengths": torch.tensor(LENGTHS), "logits": logits}
    return *folders, expected | {"drafts": logits.argmax(2)}


def _assist(target, head, tokens):
    seen = target(
        tokens[None, :-1], output_hidden_states=True, return_shared_kv_states=True, use_cache=False
    )
    state, token, steps = seen.hidden_states[-1][:, -1:], tokens[None, -1:], []
    for _ in range(3):
        guess = head(
            inputs_embeds=torch.cat([target.get_input_embeddings()(token), state], dim=2),
            position_ids=torch.tensor([[len(tokens) - 1]]),
            shared_kv_states=seen.shared_kv_states,
        )
        state, token = guess.last_hidden_state, guess.logits.argmax(2)
        steps.append(guess.logits[0, 0])
    return torch.stack(steps)
