"""Where the Triton tests run: on a GPU under `make test-gpu`, and otherwise in the interpreter."""

import os

import torch

ON_GPU = os.getenv("TEST_ON_GPU") == "1"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# The interpreter's tl.dot is wrong for bf16.
DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float16]
TRITON = {
    "kernels": "triton",
    "device": str(DEVICE),
    "dtype": "bfloat16" if ON_GPU else "float16",
    "kv_cache_memory_bytes": 1 << 20,
}
