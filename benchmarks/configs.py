"""Which of a folder's model configs the engine accepts, with dummy weights and fewer layers.

    python -m benchmarks.configs FOLDER [--run]

FOLDER holds files NAME_config.json, each perhaps with a NAME_hf_quant_config.json. A refusal is
reported in its one line. Any other exception ends the run, since it is a bug.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import torch

from draftwire.errors import StartupError
from draftwire.sampling import SamplingOptions
from draftwire.tree import TokenTree
from draftwire_engine.batch import Segment
from draftwire_engine.batch_buffer import build_batch
from draftwire_engine.checkpoint.dummy_weights import DummyWeights
from draftwire_engine.checkpoint.interface import Checkpoint, reading
from draftwire_engine.checkpoint.opening import open_checkpoint
from draftwire_engine.engine import Engine
from draftwire_engine.kernels import select_ops
from draftwire_engine.layers.loader import WeightCounter
from draftwire_engine.models import read_family
from draftwire_engine.numerics import fixed_prompt
from draftwire_engine.options import EngineOptions

_CONFIG, _MODELOPT = "config.json", "hf_quant_config.json"
_PROMPT_TOKENS = 2400  # It is past the 2,048 tokens that sparse attention keeps.


def count_weights(checkpoint: Checkpoint, options: EngineOptions) -> None:
    """Builds the model as the engine does before it loads anything."""
    family, device = read_family(checkpoint), torch.device("cpu")
    ops = select_ops(options, device, family.config.dtype)
    weights = DummyWeights(device, checkpoint.quantization)
    with reading(f"the config of {checkpoint.name}"):
        family.build(WeightCounter(weights, ops, dtype=family.config.dtype))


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


def judge(stem: Path, options: EngineOptions, *, runs: bool) -> tuple[str, str]:
    """Returns the config's verdict, and a line that explains it."""
    with tempfile.TemporaryDirectory() as folder:
        for filename in (_CONFIG, _MODELOPT):
            if (path := Path(f"{stem}_{filename}")).exists():
                shutil.copy(path, Path(folder, filename))
        try:
            checkpoint = open_checkpoint(folder, options)
            if runs:
                return "accepted", f"{stem.name} gives token {first_token(checkpoint, options)}"
            count_weights(checkpoint, options)
        except StartupError as error:
            # Any other cause is a bug of ours.
            if not isinstance(error.__cause__, ValueError | None):
                raise
            return "refused", str(error).replace(folder, stem.name)
    return "accepted", stem.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--only", default="*", help="a glob for the names")
    parser.add_argument("--run", action="store_true", help="also give a token after a long prompt")
    parser.add_argument("--hf-overrides", type=json.loads, default={}, help="to shrink the models")
    arguments = parser.parse_args()
    options = EngineOptions(
        load_format="dummy",
        max_model_len=_PROMPT_TOKENS + 1,
        hf_overrides={"num_hidden_layers": arguments.layers} | arguments.hf_overrides,
    )
    stems = [
        path.with_name(path.name.removesuffix(f"_{_CONFIG}"))
        for path in sorted(arguments.folder.glob(f"{arguments.only}_{_CONFIG}"))
        if not path.name.endswith(_MODELOPT)
    ]
    counts = dict.fromkeys(("accepted", "refused"), 0)
    for stem in stems:
        verdict, detail = judge(stem, options, runs=arguments.run)
        print(f"{verdict:10}{detail}", flush=True)
        counts[verdict] += 1
    print(f"of {len(stems)}:", ", ".join(f"{count} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
