"""Which of a folder's model configs the engine accepts, and which then give a token.

    python -m benchmarks.configs FOLDER [--run]

FOLDER holds files NAME_config.json, each perhaps with a NAME_hf_quant_config.json. Each model is
built at its full size, without weights. A refusal is reported in its one line. Any other exception
ends the run, since it is a bug.

With --run, a smaller copy on dummy weights also prefills a long prompt. It has every kind of the
model's layers, and its head sizes, grouping, windows, rope, experts' routing and quantization.
"""

import argparse
import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.dummy_weights import DummyWeights
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.config import ModelConfig
from draftwire_engine.engine import Engine
from draftwire_engine.kernels import select_ops
from draftwire_engine.layers.loader import WeightCounter
from draftwire_engine.models import read_family
from draftwire_engine.numerics import fixed_prompt
from draftwire_engine.options import EngineOptions

_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
_PROMPT_TOKENS = 2400  # It is past the 2,048 tokens that sparse attention keeps.
# Every quantized group divides these widths, and the usual head counts divide the first.
_SMALL_SIZES = {
    "hidden_size": 384,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "moe_latent_size": 128,
    "q_lora_rank": 128,
    "index_n_heads": 8,
    "vocab_size": 1024,
}
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_global_key_value_heads")
_UNGROUPED_HEADS = 8


def count_weights(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """Builds the model as the engine does before it loads anything."""
    family, device = read_family(checkpoint), torch.device("cpu")
    ops = select_ops(options, device, family.config.dtype)
    weights = DummyWeights(device, checkpoint.quantization)
    with reading(f"the config of {checkpoint.name}"):
        family.build(WeightCounter(weights, ops, dtype=family.config.dtype))


def layers_of_every_kind(config: ModelConfig) -> int:
    """Counts the first layers that it takes to have each kind once."""
    kinds = [
        (each.has_mixer, type(each.pages), each.window, each.rope, bool(each.moe))
        for each in config.layers
    ]
    return 1 + max(map(kinds.index, kinds))


def shrinking_overrides(checkpoint: Checkpoint) -> dict[str, Any]:
    """Attention takes most of a prefill's time once a model is narrow, so heads are cut too."""
    fields = checkpoint.fields.get("text_config") or checkpoint.fields
    small = {name: size for name, size in _SMALL_SIZES.items() if fields.get(name)}
    small |= {name: 0 for name in _TOKEN_IDS if fields.get(name)}
    counts = {name: fields[name] for name in _HEAD_COUNTS if fields.get(name)}
    divisor = math.gcd(*counts.values())
    if divisor == (heads := fields["num_attention_heads"]):
        divisor = max(heads // _UNGROUPED_HEADS, 1)
    small |= {name: count // divisor for name, count in counts.items()}
    if not (fields.get("head_dim") or fields.get("kv_lora_rank")):
        small["head_dim"] = fields["hidden_size"] // heads
    small["num_hidden_layers"] = layers_of_every_kind(read_family(checkpoint).config)
    return small if fields is checkpoint.fields else {"text_config": small}


def first_token(checkpoint: Checkpoint, options: EngineOptions) -> int:
    """Makes the weights, and prefills a prompt in chunks as a target does."""
    engine = Engine(checkpoint, options)
    prompt, rows = (
        fixed_prompt(engine.config.vocab_size, _PROMPT_TOKENS),
        engine.ops.default_pass_rows,
    )
    for start in range(0, len(prompt), rows):
        chunk = prompt[start : start + rows]
        engine.pool.reserve(0, start + len(chunk))
        segment = Segment(engine.pool.pages_of(0), start, chunk, TokenTree(), SamplingOptions())
        logits = engine.logits(build_batch([segment], engine.device))
        engine.pool.commit(0, chunk)
    if not logits.isfinite().all():
        raise ArithmeticError(f"the logits of {checkpoint.name} are not finite")
    return int(logits.argmax())


def judge(stem: Path, *, runs: bool) -> tuple[str, str]:
    """Returns the config's verdict, and a line that explains it."""
    options = EngineOptions(load_format="dummy", max_model_len=_PROMPT_TOKENS + 1)
    with tempfile.TemporaryDirectory() as folder:
        for filename in (_CONFIG, _MODELOPT):
            if (path := Path(f"{stem}_{filename}")).exists():
                shutil.copy(path, Path(folder, filename))
        try:
            count_weights(checkpoint := open_checkpoint(folder, options), options)
        except StartupError as error:
            # Any other cause is a bug of ours.
            if not isinstance(error.__cause__, ValueError | None):
                raise
            return "refused", str(error).replace(folder, stem.name)
        if not runs:
            return "accepted", stem.name
        options = replace(options, hf_overrides=shrinking_overrides(checkpoint))
        token = first_token(open_checkpoint(folder, options), options)
    return "accepted", f"{stem.name} gives token {token}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="a glob for the names")
    parser.add_argument("--run", action="store_true", help="also give a token after a long prompt")
    arguments = parser.parse_args()
    stems = [
        path.with_name(path.name.removesuffix(f"_{_CONFIG}"))
        for path in sorted(arguments.folder.glob(f"{arguments.only}_{_CONFIG}"))
        if not path.name.endswith(_MODELOPT)
    ]
    counts = dict.fromkeys(("accepted", "refused"), 0)
    for stem in stems:
        verdict, detail = judge(stem, runs=arguments.run)
        print(f"{verdict:10}{detail}", flush=True)
        counts[verdict] += 1
    print(f"of {len(stems)}:", ", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
