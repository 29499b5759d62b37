/* Builds every kernel from the primitives that the including isa_*.c file has defined. */
#include "attention.h"
#include "delta.h"
#include "experts.h"
#include "latent.h"
#include "lora.h"
#include "matrices.h"
#include "routing.h"
#include "rowwise.h"
#include "sparse.h"

const struct kernels KERNELS = {
    .name = KERNELS_NAME,
    .panel_columns = PANEL,
    .tile_rows = tile_rows,
    .panel_bytes = panel_bytes,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .lora_linear = lora_linear,
    .head_linear = head_linear,
    .run_experts = run_experts,
    .route = route,
    .add_norm = add_norm,
    .norm_heads = norm_heads,
    .layer_norm = layer_norm,
    .gated = gated,
    .soft_cap = soft_cap,
    .multiply_by_sigmoid = multiply_by_sigmoid,
    .rotate_and_store = rotate_and_store,
    .rotate_and_store_latent = rotate_and_store_latent,
    .attend = attend,
    .select_tokens = select_tokens,
    .attend_selected = attend_selected,
    .run_delta_net = run_delta_net,
    .fold_page = fold_page,
};
