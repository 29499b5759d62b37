import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.shapes import LLAMA_3_1_8B, write_config
from tests.support.gpu import ON_GPU

# Most shared memory for one block. sm_86 and sm_89 run sm_80's code with less than its 163 KB.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}
WITH_DOTS = {"_matmul", "_attend_chunk", "_attend_prefix", "_attend_tail"}
OTHERS = {
    "_embed",
    "_reorder",
    "_route",
    "_sort_pairs",
    "_sum_experts",
    "_add_norm",
    "_gated",
    "_norm_heads",
    "_soft_cap",
    "_rotate_and_store",
    "_rotate_and_store_latent",
    "_multiply_by_sigmoid",
    "_convolve",
    "_recur",
    "_gated_norm",
    "_move",
    "_fold",
    "_range_of_block",
    "_weigh_block",
    "_shortlist_block",
    "_find_floors",
    "_best_of_block",
    "_best_of_row",
    "_log_normalizers",
    "_residual",
    "_accept",
    "_keep_paths",
}


@pytest.mark.skipif(ON_GPU, reason="needs no GPU, so it is left to `make test`")
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_at_the_shapes_of_real_models(tmp_path, capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    command += [write_config(LLAMA_3_1_8B | {"num_hidden_layers": 2}, tmp_path), str(capability)]
    compiled = json.loads(subprocess.check_output(command, env=env, cwd=Path(__file__).parents[2]))

    assert {key.split()[0] for key in compiled} == WITH_DOTS | (
        OTHERS if capability == 80 else set()
    )
    assert {key.split()[0] for key, each in compiled.items() if each["dots"]} == WITH_DOTS
    assert max(each["shared"] for each in compiled.values()) <= SHARED_BYTES[capability]
    # Without asynchronous copies a matmul cannot keep the memory bus busy.
    matmuls = {key: each for key, each in compiled.items() if key.startswith("_matmul")}
    assert not [key for key, each in matmuls.items() if not each["pipelined"] or each["spilled"]]
    # The forms of attention can only agree to the bit if they run on the same instructions.
    attention = {key: each["dots"] for key, each in compiled.items() if key.startswith("_attend")}
    for head_dim, rope in ((128, 0), (256, 0), (512, 0), (512, 64)):
        shape = f"'HEAD_DIM': {head_dim},.*'ROPE': {rope},"
        dots = [each for key, each in attention.items() if re.search(shape, key)]
        assert dots
        assert dots == dots[:1] * 3
