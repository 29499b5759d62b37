"""EAGLE-3 and DSpark heads, exported by `specforge` and run by its training passes."""

# ruff: noqa: E402
import copy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from common import (
    DRAFT_VOCAB,
    EAGLE_STEPS,
    MASK_TOKEN,
    TARGET,
    TARGET_LAYERS,
    VOCAB,
    Round,
    greedy_chain,
    layer_config,
    load_target,
    outputs_of,
    randomize,
    reduced_vocab,
    target_states,
    write_expected,
)
from torch import Tensor
from transformers import LlamaConfig, PreTrainedModel, Qwen3Config

# The loss is a Triton kernel, and no draft depends on it.
sys.modules["specforge.core.loss"] = mock.MagicMock()

from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
from specforge.algorithms.eagle3.model import OnlineEagle3Model
from specforge.export.to_hf import export_to_hf
from specforge.export.to_sglang import export_to_sglang
from specforge.modeling.draft import (
    DSparkDraftModel,
    LlamaForCausalLMEagle3,
    extract_context_feature,
)
from specforge.modeling.target.target_head import TargetHead


def export(name: str, model: PreTrainedModel, strategy: str, exporter: Callable[..., str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        state, config = Path(folder, "state.pt"), Path(folder, "config.json")
        weights = copy.deepcopy(model).bfloat16().state_dict()
        torch.save({"strategy": strategy, "draft_state_dict": weights}, state)
        model.config.architectures = [type(model).__name__]
        model.config.to_json_file(config)
        exporter(str(state), str(config), name)


def eagle3(name: str) -> None:
    target = load_target()
    ids = [0, 2, 5]
    config = LlamaConfig(
        **layer_config(1),
        draft_vocab_size=DRAFT_VOCAB,
        eagle_config={"eagle_aux_hidden_state_layer_ids": ids, "use_aux_hidden_state": True},
    )
    model = LlamaForCausalLMEagle3(config)
    randomize(model, name)
    model.load_embedding(TARGET)
    model.t2d, model.d2t = reduced_vocab(name)
    export(name, model, "eagle3", export_to_sglang)
    trainer = OnlineEagle3Model(model, length=EAGLE_STEPS)

    def draft(length: int) -> Round:
        # The library leaves this to SGLang, where id i is the output of layer i, as in DFlash.
        taps = extract_context_feature(target_states(target, length), ids)

        def forward(tokens: Tensor) -> tuple[Tensor, None]:
            everything = torch.ones_like(tokens)
            teacher = torch.zeros(*tokens.shape, VOCAB)
            tokens, teacher, loss_mask = TargetHead.preprocess(None, tokens, teacher, everything)
            with outputs_of(model.lm_head) as passes:
                trainer(tokens, everything, teacher, loss_mask, taps)
            return torch.stack([logits[0, length - 2] for logits in passes]), None

        return greedy_chain(length, EAGLE_STEPS, model.d2t, forward)

    write_expected(name, draft)


def dspark(name: str) -> None:
    target = load_target()
    config = Qwen3Config(
        **layer_config(2),
        block_size=4,
        num_target_layers=TARGET_LAYERS,
        dflash_config={
            "mask_token_id": MASK_TOKEN,
            "target_layer_ids": [2, 6],
            "markov_rank": 8,
            "markov_head_type": "vanilla",
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        },
    )
    model = DSparkDraftModel(config)
    randomize(model, name)
    export(name, model, "dspark", export_to_hf)
    # Not spec_generate: it drops the anchor's row, which training makes the first draft.
    trainer = OnlineDSparkModel(
        model,
        target.lm_head,
        target.model.embed_tokens,
        MASK_TOKEN,
        block_size=model.block_size,
        attention_backend="sdpa",
    )

    def draft(length: int) -> Round:
        states = target_states(target, length)
        taps = extract_context_feature(states, model.target_layer_ids)

        def forward(tokens: Tensor) -> tuple[Tensor, Tensor]:
            # An anchor needs its successor in the loss mask too, so this leaves one choice.
            loss_mask = torch.zeros(tokens.shape)
            loss_mask[0, length - 1 : length + 1] = 1
            with (
                mock.patch.object(model, "apply_logits_head", wraps=model.apply_logits_head) as spy,
                outputs_of(model.confidence_head) as confidences,
            ):
                trainer(tokens, taps, loss_mask, states[-1])
            logits = model.apply_logits_head(*spy.call_args.args, **spy.call_args.kwargs)
            return logits[0, 0], confidences[0][0, 0].sigmoid()

        return greedy_chain(length, model.block_size, None, forward)

    write_expected(name, draft)


if __name__ == "__main__":
    eagle3("eagle3-specforge")
    dspark("dspark-specforge")
