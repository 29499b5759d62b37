"""How to load a model. Free of torch, so that the command line can import it quickly."""

from dataclasses import dataclass, replace
from typing import Any

DTYPES = ("auto", "bfloat16", "float16", "float32")
KERNELS = (
    "auto",
    "triton",
    "amx",
    "avx512-bf16",
    "avx512-vnni",
    "avx512",
    "avx2",
    "neon",
    "portable",
    "reference",
)
ONLINE_QUANTIZATIONS = ("int8", "int4")
# Each of vLLM's values for --quantization names checkpoints of these methods.
QUANT_METHODS = {
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "compressed-tensors": ("compressed-tensors",),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "fp8": ("fp8",),
    "gguf": ("gguf",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "modelopt": ("modelopt",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "moe_wna16": ("awq", "gptq"),
    "mxfp4": ("mxfp4",),
}
QUANTIZATIONS = (*ONLINE_QUANTIZATIONS, *QUANT_METHODS)
LOAD_FORMATS = ("auto", "safetensors", "dummy")
MAX_LORA_RANK = 512  # csrc/lora.h has the same limit.


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    revision: str | None = None
    target_revision: str | None = None  # It pins the target whose tensors a head borrows.
    hf_overrides: dict[str, Any] | None = None
    target_hf_overrides: dict[str, Any] | None = None
    device: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    kernels: str = "auto"
    exact: bool = True
    load_format: str = "auto"
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    max_num_batched_tokens: int | None = None  # The cache has room for a pass of this many.
    enable_prefix_caching: bool = True
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    max_cudagraph_capture_size: int = 256  # It counts tokens.
    enable_lora: bool = False  # A draft ignores it.
    max_loras: int = 1  # One pass takes this many adapters, beside the base.
    max_lora_rank: int = 16
    # A draft cannot change the text, so its "auto" dtype may give up precision for speed.
    is_draft: bool = False

    @property
    def of_target(self) -> "EngineOptions":
        """A draft service reads its target's checkpoint with these."""
        return replace(self, revision=self.target_revision, hf_overrides=self.target_hf_overrides)

    @property
    def has_lora_slots(self) -> bool:
        return self.enable_lora and not self.is_draft
