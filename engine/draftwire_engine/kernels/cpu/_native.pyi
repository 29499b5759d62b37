# Every int but a count is an address. The tuples are the structs of csrc/kernels.h.
_Struct = tuple[int, ...]

def instruction_sets() -> list[tuple[str, int]]: ...
def set_thread_count(count: int, /) -> None: ...
def panel_bytes(isa: int, matrix: int, /) -> int: ...
def tile_rows(isa: int, matrix: int, /) -> int: ...
def pack(isa: int, matrix: int, sources: _Struct, /) -> None: ...
def embed(isa: int, out: int, fused: _Struct, token_ids: int, rows: int, /) -> None: ...
def linear(
    isa: int, out: int, x: int, rows: int, inputs: int, fused: _Struct, tiling: _Struct, /
) -> None: ...
def route(
    isa: int, expert_ids: int, weights: int, logits: int, rows: int, routing: _Struct, /
) -> None: ...
def run_experts(
    isa: int,
    out: int,
    x: int,
    rows: int,
    expert_ids: int,
    weights: int,
    top_k: int,
    experts: tuple[int | _Struct, ...],
    tiling: _Struct,
    /,
) -> None: ...
def add_norm(
    isa: int, out: int, residual: int, delta: int, weight: int, rows: int, width: int, eps: float, /
) -> None: ...
def norm_heads(
    isa: int, x: int, weights: int, rows: int, width: int, heads: int, dim: int, eps: float, /
) -> None: ...
def gated(isa: int, out: int, x: int, rows: int, width: int, activation: int, /) -> None: ...
def soft_cap(isa: int, x: int, rows: int, width: int, cap: float, /) -> None: ...
def multiply_by_sigmoid(isa: int, x: int, gates: int, rows: int, width: int, /) -> None: ...
def rotate_and_store(
    isa: int,
    queries: int,
    qkv: int,
    heads: int,
    rotary: int,
    rotary_dim: int,
    batch: _Struct,
    cache: _Struct,
    /,
) -> None: ...
def lora_linear(
    isa: int,
    out: int,
    x: int,
    rows: int,
    inputs: int,
    weight: tuple[int, int],
    lora: tuple[int, ...],
    slots: int,
    tiling: tuple[int, int],
    /,
) -> None: ...
def head_linear(
    isa: int,
    out: int,
    x: int,
    rows: int,
    heads: int,
    inputs: int,
    fused: _Struct,
    tiling: _Struct,
    /,
) -> None: ...
def rotate_and_store_latent(
    isa: int, tensors: _Struct, heads: int, batch: _Struct, cache: _Struct, /
) -> None: ...
def attend(
    isa: int,
    out: int,
    queries: int,
    heads: int,
    batch: _Struct,
    cache: _Struct,
    softmax: tuple[int, int, float],
    /,
) -> None: ...
def layer_norm(
    isa: int, x: int, weight: int, bias: int, rows: int, width: int, epsilon: float, /
) -> None: ...
def select_tokens(
    isa: int,
    slots: int,
    top_k: int,
    queries: int,
    weights: int,
    heads: int,
    batch: _Struct,
    cache: _Struct,
    /,
) -> None: ...
def attend_selected(
    isa: int,
    out: int,
    queries: int,
    rows: int,
    heads: int,
    slots: int,
    top_k: int,
    cache: _Struct,
    scale: float,
    /,
) -> None: ...
def run_delta_net(
    isa: int, out: int, projected: int, net: tuple[float, ...], batch: _Struct, cache: _Struct, /
) -> None: ...
def fold_page(isa: int, stack: _Struct, layers: int, pages: int, full: int, to: int, /) -> None: ...
def top_tokens(
    ids: int, scores: int, count: int, logits: int, rows: int, vocab: int, sampling: _Struct, /
) -> None: ...
def log_normalizers(out: int, logits: int, rows: int, vocab: int, /) -> None: ...
def residual_logits(
    out: int, logits: int, rows: int, vocab: int, sampling: _Struct, draws: _Struct, /
) -> None: ...
