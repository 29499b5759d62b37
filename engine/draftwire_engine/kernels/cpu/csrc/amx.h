/* bf16 matrices on AMX tiles, in the layout of bf16_pairs.h. int8 is no faster here than on VNNI.
 *
 * An output of a tile instruction depends only on its own row and column. Tiles 0 to 3 hold sums,
 * 4 and 5 activations, and 6 and 7 the two halves of a panel.
 */
#include "bf16_pairs.h"

#define AMX_ROWS 16
#define AMX_DEPTH 32 /* It counts bf16 values. */
#define AMX_BYTES (AMX_ROWS * 64)

/* Zeroes the tiles, and cuts them to size so that they touch nothing past the last row. */
INLINE void configure_tiles(int rows) {
    struct {
        uint8_t palette, start_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1};
    int upper = (int)min64(rows, AMX_ROWS), lower = (int)max64(rows - AMX_ROWS, 1);
    const int heights[] = {upper, upper, lower, lower, upper, lower, AMX_ROWS, AMX_ROWS};
    for (int tile = 0; tile < 8; tile++) config.row_bytes[tile] = 64, config.rows[tile] = heights[tile];
    __asm__ volatile("ldtilecfg %0" ::"m"(config) : "memory");
}

/* The depth is a multiple of AMX_DEPTH. */
TARGET static void multiply_bf16_tiles(int rows, const struct product_tile *tile) {
    const char *weights = tile->panel, *x = tile->x, *prefetch = tile->prefetch;
    int64_t lines = ceil_div(2 * AMX_BYTES / 64, tile->prefetch_divisor);
    configure_tiles(rows);
    for (int64_t k = 0; k < tile->matrix->depth; k += AMX_DEPTH) {
        for (int64_t line = 0; line < lines; line++, prefetch += 64) __builtin_prefetch(prefetch, 0, 2);
        _tile_loadd(4, x, 64);
        _tile_loadd(6, weights, PAIR_ROW_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, weights + 64, PAIR_ROW_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (rows > AMX_ROWS) {
            _tile_loadd(5, x + AMX_BYTES, 64);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        weights += 2 * AMX_BYTES, x += rows * 64;
    }
    int64_t stride = tile->out_stride * sizeof(float);
    _tile_stored(0, tile->out, stride);
    _tile_stored(1, tile->out + LANES, stride);
    if (rows > AMX_ROWS) {
        _tile_stored(2, tile->out + AMX_ROWS * tile->out_stride, stride);
        _tile_stored(3, tile->out + AMX_ROWS * tile->out_stride + LANES, stride);
    }
    __asm__ volatile("" ::: "memory"); /* gcc does not know that the tile stores wrote to memory. */
}

INLINE struct product_kernel bf16_tile_kernel(const struct matrix *matrix) {
    struct product_kernel kernel = pair_kernel(matrix);
    kernel.tile_rows = 2 * AMX_ROWS, kernel.multiply = multiply_bf16_tiles;
    return kernel;
}
