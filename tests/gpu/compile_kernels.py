"""Compiles launches ahead of time, and prints the compiler's figures for each, as JSON.

    python -m tests.gpu.compile_kernels CONFIG_FOLDER CAPABILITY=PATTERN...

It compiles the launches whose "case: kernel" the pattern matches. The others of the first
capability go through Triton's front end only, which is quick and is where its versions differ
most. It is a script because a process that has imported Triton's interpreter cannot compile.
"""

import json
import re
import sys
from pathlib import Path
from subprocess import check_output
from tempfile import NamedTemporaryFile

import triton
from torch.utils._pytree import tree_map
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.gpu.launches import cases, launches_of

# These also report their inner loop's instructions, as does a matmul that spills.
DISASSEMBLED = (
    r"^90 format .*: _matmul|^100 two warps .*: _matmul|^90 .*_attend_prefix|"
    r"(latent|sparse).*: _attend_(?!tail)"
)


def specialize(backend, kernel, arguments, settings):
    """As Triton's launcher would."""
    settings = settings | {"enable_fp_fusion": False}
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(backend, settings, *bind(*arguments, **settings))
    return ASTSource(kernel, *specialization), options


def run_front_end(backend, source, options):
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    source.make_ir(backend.target, options, functions, backend.get_module_map(), context)


def read_cubin(cubin, option):
    tool = triton.knobs.nvidia.cuobjdump.path
    env = {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return check_output([tool, option, file.name], text=True, env=env)


def inner_loop(cubin):
    """The opcodes of the shortest loop that uses tensor cores."""
    code = re.findall(r"/\*(\w{4,5})\*/ +(?:@\S+ )?(\w+)(.*);", read_cubin(cubin, "-sass"))
    loops = [
        [opcode for at, opcode, _ in code if int(goal[1], 16) <= int(at, 16) <= int(end, 16)]
        for end, branch, operands in code
        if branch == "BRA" and (goal := re.search(r"0x(\w+)", operands))
    ]
    return min((loop for loop in loops if any("MMA" in each for each in loop)), key=len)


def waits_for_a_load(ttgir):
    """Whether an inner loop around a dot reads global memory other than by asynchronous copies."""
    loops = re.findall(r"^(?=( +)(?:\S+ = )?scf\.for .*\n((?:\1 .*\n)*))", ttgir, re.MULTILINE)
    inner = [body for _, body in loops if "scf.for" not in body]
    bodies = [body for body in inner if re.search(r"[._]dot |tc_gen5_mma ", body)]
    return not bodies or any("tt.load" in body for body in bodies)


def figures(compiled):
    usage, ptx = read_cubin(compiled.asm["cubin"], "-res-usage"), compiled.asm["ptx"]
    ttgir = compiled.asm["ttgir"]
    return {
        "shared": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "tensor_memory": compiled.metadata.tmem_size or 0,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "pipelined": not waits_for_a_load(ttgir),
        # The most blocks of 16-bit numbers that one load has room for in shared memory.
        "buffers": max(map(int, re.findall(r"memdesc<(\d+)x\d+x\d+xbf16", ttgir)), default=0),
        "dots": sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma|sync)", ptx))),
    }


def main(folder, *selections):
    results = []
    for selection in selections:
        capability, pattern = selection.split("=", 1)
        backend, seen = make_backend(GPUTarget("cuda", int(capability), 32)), set()
        for name, case in cases(folder).items():
            for kernel, _, arguments, settings in launches_of(case, int(capability)):
                types = tree_map(lambda each: getattr(each, "dtype", type(each)), arguments)
                if (key := f"{kernel.__name__} {settings} {types}") in seen:
                    continue
                seen.add(key)
                result = {"capability": int(capability), "case": name, "kernel": kernel.__name__}
                source, options = specialize(backend, kernel, arguments, settings)
                if re.search(pattern, f"{name}: {kernel.__name__}"):
                    compiled = triton.compile(source, backend.target, vars(options))
                    result |= figures(compiled)
                    spills = result["spilled"] and kernel.__name__ in ("_matmul", "_route_linear")
                    if spills or re.search(DISASSEMBLED, f"{capability} {name}: {kernel.__name__}"):
                        result["loop"] = " ".join(inner_loop(compiled.asm["cubin"]))
                    results.append(result)
                elif selection == selections[0]:
                    run_front_end(backend, source, options)
    print(json.dumps({"version": triton.__version__, "compiled": results}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
