"""How to load a model. Free of torch, so that the command line can import it quickly."""

from dataclasses import dataclass

DTYPES = ("auto", "bfloat16", "float16", "float32")
KERNELS = ("auto", "avx512", "avx2", "portable", "reference")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    dtype: str = "auto"
    kernels: str = "auto"
    max_model_len: int | None = None
    kv_cache_memory_bytes: int | None = None
    # A draft cannot change the text, so its "auto" dtype may give up precision for speed.
    is_draft: bool = False
