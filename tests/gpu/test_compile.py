"""What Triton's compiler makes of the kernels. No GPU is needed.

OLDEST_TRITON names a folder with the oldest Triton that we allow. COMPILE_EVERYTHING=1 compiles
every launch for every architecture on both, which takes a core about half an hour.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.support.shapes import LLAMA_3_1_8B, write_config
from tests.support.gpu import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="needs no GPU, so it is left to `make test`")
EVERYTHING = bool(os.environ.get("COMPILE_EVERYTHING"))
ROOT = Path(__file__).parents[2]
# Most shared memory for one block, in KB. sm_80 has 163, but stands in for sm_86 and sm_87 here.
SHARED_KB = {80: 99, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
TENSOR_MEMORY_COLUMNS = 512
# By default, the launches that each version compiles for each architecture. Only dots and FP8 are
# lowered differently from one to the next: sm_89 adds FP8, and sm_90 and sm_100 new tensor cores.
COVERING = {
    "installed": {
        80: "^(?!format|two warps|tile awq 32x64x128x2)|format (fp8 by output|q6_k|iq2|act|nvfp4)",
        89: "format fp8 by output",
        90: "lora|^(?!format|two warps|tile awq ..x64x128x2).*_matmul|_attend|_route_linear|"
        "_score_tokens|format (awq|.*fp4|q4_k|q6_k|q8_0|iq4_xs)",
        100: "format awq|two warps (awq|q4_k)|llama|tile awq 64x128x128x8x3xTrue",
        120: "format mxfp4|latent: _attend_prefix",
    },
    "oldest": {
        90: "lora|format (fp8 by output|act|awq|.*fp4|q4_k|q6_k|iq4_xs)|llama|latent|sparse|"
        "experts|mamba|_add_children|_best_candidates|_below_roots|_add_ranks",
        80: "format awq|llama: _attend_prefix",
        100: "two warps awq|format fp8 by output|latent: _attend_prefix|tile dense 128x128",
        120: "format q5_k|llama: _attend_prefix",
    },
}
# For 64 weights, on sm_90 and in the two warps' tile on sm_100. An H100's SM issues 128 a clock and
# reads 13 bytes, so memory is the limit below 79 for each bit of a weight. On a B200 that is 36.
MOST_INSTRUCTIONS = {
    "awq": (220, 225),
    "q4_0": (265, 235),
    "mxfp4": (320, 305),
    "nvfp4": (345, 340),
    "q4_k": (364, 370),
    "q6_k": (390, 330),
    "q8_0": (295, 245),
    "iq4_xs": (435, 390),
}
# A thread's most spilled bytes, by the architecture's major number. A kernel that merges the splits
# of a tile of latents keeps one state in memory, which is 512 of them. Its loop reads none of that.
SPILLED_WITH_TWO_STATES = {8: 640, 9: 960, 10: 800, 12: 672}
# The same limit for a matmul, by compute capability. On the other chips it spills nothing.
SPILLED_BY_A_MATMUL = {86: 8, 87: 8, 89: 8, 100: 32, 103: 32, 120: 40, 121: 40}
WITH_DOTS = {"_matmul", "_route_linear", "_attend_chunk", "_attend_prefix", "_attend_tail"}
WITH_DOTS |= {"_score_tokens", "_attend_selected"}
WITH_DOTS |= {"_shrink", "_expand"}
OTHERS = {
    "_embed",
    "_expand_rows",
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
    "_layer_norm",
    "_keep_best",
    "_merge_selected",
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
    "_add_children",
    "_best_candidates",
    "_below_roots",
    "_add_ranks",
}


def compile_on(version, folder):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"
    if version == "oldest":
        if not (oldest := env.get("OLDEST_TRITON")):
            pytest.skip("OLDEST_TRITON is not set")
        paths = str(Path(oldest).resolve()), env.get("PYTHONPATH")
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # The oldest Triton's disassembler cannot read sm_103, so the installed one's is used.
        tools = pytest.importorskip("triton").knobs.nvidia
        env["TRITON_CUOBJDUMP_PATH"] = tools.cuobjdump.path
        env["TRITON_NVDISASM_PATH"] = tools.nvdisasm.path
    patterns = COVERING[version]
    if EVERYTHING:
        patterns = dict.fromkeys(SHARED_KB, "")
    write_config(LLAMA_3_1_8B | {"num_hidden_layers": 2}, folder)
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", folder]
    command += [f"{capability}={pattern}" for capability, pattern in patterns.items()]
    report = json.loads(subprocess.check_output(command, env=env, cwd=ROOT))
    if version == "oldest":
        allowed = re.search(r'"triton>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
        assert report["version"] in (allowed, f"{allowed}.0")
    assert {each["capability"] for each in report["compiled"]} == set(patterns)
    return [SimpleNamespace(**each) for each in report["compiled"]]


def spills_in_loop(launch):
    """Counts the inner loop's loads and stores of local memory, if it was disassembled."""
    return len(re.findall(r"\b(LDL|STL)\b", getattr(launch, "loop", "")))


def check_every_kernel_fits_its_chip(compiled):
    assert not [each for each in compiled if each.shared > SHARED_KB[each.capability] * 1024]
    assert not [each for each in compiled if each.tensor_memory > TENSOR_MEMORY_COLUMNS]


def check_matmuls_load_asynchronously_and_spill_little(compiled):
    """Otherwise they cannot keep the memory bus busy."""
    matmuls = [each for each in compiled if each.kernel in ("_matmul", "_route_linear")]
    assert matmuls
    assert not [each for each in matmuls if not each.pipelined]
    for each in matmuls:
        assert each.spilled <= SPILLED_BY_A_MATMUL.get(each.capability, 0), each
        if each.spilled:
            assert each.loop, each
            assert not spills_in_loop(each), each


def check_the_forms_of_attention_run_on_the_same_instructions(compiled):
    """They can only agree to the bit if they do."""
    dots = defaultdict(list)
    for each in compiled:
        if each.kernel.startswith("_attend") and each.dots:
            dots[each.capability, each.case].append(each.dots)
    assert dots[90, "attention latent"] == [["wgmma"]] * 3
    assert not {key: each for key, each in dots.items() if each != each[:1] * len(each)}


def check_attention_loads_ahead_of_its_arithmetic(compiled):
    for each in compiled:
        if each.kernel not in (
            "_attend_prefix",
            "_attend_chunk",
            "_attend_selected",
            "_score_tokens",
        ):
            continue
        assert each.pipelined, each
        if each.kernel == "_attend_prefix":
            assert each.buffers >= 2, each
        elif each.capability == 90:  # An SM runs at least eight warps.
            assert 8 // each.warps * each.shared < SHARED_KB[90] * 1024, each


def check_attention_keeps_its_spills_out_of_its_loop(compiled):
    for each in compiled:
        if not (each.kernel.startswith("_attend") or each.kernel == "_score_tokens"):
            continue
        major, is_latent = each.capability // 10, re.search("latent|sparse 128", each.case)
        assert spills_in_loop(each) <= 16 * (major == 10), each
        if each.kernel == "_attend_tail":  # All of it is that loop.
            most = 16
        elif each.kernel in ("_attend_prefix", "_score_tokens"):
            most = 192 if is_latent and major == 9 else 96
        else:
            most = SPILLED_WITH_TWO_STATES[major] if is_latent else 224
        assert each.spilled <= most, each


def check_quantized_loops_are_short(compiled):
    measured = set()
    for each in compiled:
        name = each.case.removeprefix("format ").removeprefix("two warps ")
        if name in MOST_INSTRUCTIONS and hasattr(each, "loop"):
            # A block of either tile has 64 x 128 weights.
            per_64_weights = len(each.loop.split()) * each.warps / 4
            assert per_64_weights <= MOST_INSTRUCTIONS[name][each.capability == 100], each
            measured.add((each.capability, name))
    assert measured >= {(90, "awq"), (90, "q4_k"), (90, "q6_k"), (100, "awq")}


# One test for each version, since parallel workers would each repeat a shared fixture.
@pytest.mark.timeout(7200 if EVERYTHING else 600)
@pytest.mark.parametrize("version", COVERING)
def test_every_kernel_compiles_at_the_shapes_of_real_models(version, tmp_path):
    compiled = compile_on(version, tmp_path)
    if version == "installed" or EVERYTHING:
        assert {each.kernel for each in compiled} == WITH_DOTS | OTHERS
    assert {each.kernel for each in compiled if each.dots} == WITH_DOTS
    check_every_kernel_fits_its_chip(compiled)
    check_attention_loads_ahead_of_its_arithmetic(compiled)
    check_attention_keeps_its_spills_out_of_its_loop(compiled)
    check_quantized_loops_are_short(compiled)
    check_matmuls_load_asynchronously_and_spill_little(compiled)
    check_the_forms_of_attention_run_on_the_same_instructions(compiled)
