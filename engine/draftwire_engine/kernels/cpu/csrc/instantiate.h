/* Builds every kernel from the primitives that the including isa_*.c file has defined. */
#include "attention.h"
#include "quantized.h"
#include "rowwise.h"

const struct kernels KERNELS = {
    .name = KERNELS_NAME,
    .panel_columns = PANEL,
    .tile_rows = TILE_ROWS,
    .pack = pack,
    .embed = embed,
    .linear = linear,
    .embed_quantized = embed_quantized,
    .linear_quantized = linear_quantized,
    .add_norm = add_norm,
    .gated_silu = gated_silu,
    .rotate_and_store = rotate_and_store,
    .attend = attend,
};
