/* The layout of integer codes in a panel: [run][half of the panel][bits] vectors.
 *
 * A lane is a column, and a quad is four codes, one in each of its bytes. Each vector holds as many
 * whole quads as fit in a byte. At 3, 5 and 6 bits the bits above those make up the last quads.
 */
#ifndef DRAFTWIRE_CODES_H
#define DRAFTWIRE_CODES_H

#include "byte_sums.h"

#define EVERY_BYTE 0x01010101u
#define EVERY_WIDTH(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(8)

INLINE int64_t run_bytes(int64_t bits) { return RUN * PANEL * bits / 8; }

INLINE int64_t quantized_panel_bytes(const struct matrix *matrix) {
    return start_of(matrix, CODES) + runs_of(matrix) * run_bytes(matrix->dtype);
}

/* Returns the zero of GGUF's K type that has codes of this width. */
INLINE int subscaled_zero(int64_t bits) { return bits == 3 || bits == 6 ? 1 << (bits - 1) : 0; }

/* Whether the first factor is multiplied in integers, as it is in GGUF's K types.
 * A quad then has two inputs from each half of the run, in place of four in a row. So each half of
 * a lane sums one half of the run, and one instruction applies both halves' sub-scales. */
INLINE bool has_subscales(const struct matrix *matrix) {
    struct factor first = matrix->factors[SCALES], second = matrix->factors[SCALES + 1];
    return narrow_quads(matrix) > 1 && !matrix->has_levels && matrix->zero == subscaled_zero(matrix->dtype) &&
           first.dtype == INT8 && first.group <= RUN && second.group && second.group % RUN == 0;
}

/* Some of a quad's bits, from `first` on, which one vector holds from `place` on in each byte. */
struct field {
    int vector, place, first, bits;
};

/* A quad has up to three fields. Those that it lacks have no bits. */
INLINE struct field field_of(const int bits, const int quad, const int index) {
    const int fitting = 8 / bits, spare = 8 % bits;
    if (quad < bits * fitting) return (struct field){quad / fitting, quad % fitting * bits, 0, index ? 0 : bits};
    /* These count along the spare bits of all the vectors. */
    const int start = (quad - bits * fitting) * bits, vector = start / spare + index;
    const int from = index ? vector * spare : start, to = (int)min64(start + bits, (vector + 1) * spare);
    return (struct field){vector, 8 - spare + from % spare, from - start, to > from ? to - from : 0};
}

INLINE words move_bits(words value, const int from, const int to, const int bits) {
    return (from > to ? value >> (from - to) : value << (to - from)) & (((1u << bits) - 1) << to) * EVERY_BYTE;
}

/* Reads one quad of a half panel's run. */
INLINE words unpack(const int bits, const char *codes, const int quad) {
    words result = {0};
    EACH(index, 3) {
        struct field field = field_of(bits, quad, index);
        if (field.bits)
            result |= move_bits((words)load(codes + field.vector * sizeof(words)), field.place, field.first, field.bits);
    }
    return result;
}

INLINE void pack_run(const int bits, char *out, const words quads[QUADS]) {
    words packed[QUADS] = {0};
    EACH(quad, QUADS) EACH(index, 3) {
        struct field field = field_of(bits, quad, index);
        if (field.bits) packed[field.vector] |= move_bits(quads[quad], field.first, field.place, field.bits);
    }
    memcpy(out, packed, bits * sizeof(words));
}

#define PACK_CASE(bits) \
    case bits: \
        pack_run(bits, out, quads); \
        break;

/* The first column of each half panel packs the codes of all its columns. */
TARGET static void pack_quantized(const struct matrix *matrix, int64_t column, const char *const *sources) {
    char *panel = matrix->panels + column / PANEL * quantized_panel_bytes(matrix);
    pack_factors(panel, matrix, column, sources + 1);
    if (column % LANES) return;
    int64_t depth = matrix->depth, bytes = run_bytes(matrix->dtype), lanes = min64(LANES, matrix->columns - column);
    char *out = panel + start_of(matrix, CODES) + column % PANEL / LANES * bytes / 2;
    bool interleaves = has_subscales(matrix);
    uint32_t runs[LANES][QUADS] = {0};
    for (int64_t k = 0; k < depth; k += RUN, out += bytes) {
        for (int lane = 0; lane < lanes; lane++) {
            const char *in = sources[0] + (column + lane) * depth + k;
            if (k + RUN <= depth)
                memcpy(runs[lane], in, RUN);
            else
                memcpy(memset(runs[lane], 0, RUN), in, depth - k);
        }
        uint32_t transposed[QUADS][LANES];
        for (int lane = 0; lane < LANES; lane++) EACH(quad, QUADS) transposed[quad][lane] = runs[lane][quad];
        words quads[QUADS];
        EACH(quad, QUADS) {
            words early = (words)load(transposed[quad / 2]), late = (words)load(transposed[(QUADS + quad) / 2]);
            words mixed = (early >> quad % 2 * 16 & 0xffff) | late >> quad % 2 * 16 << 16;
            quads[quad] = interleaves ? mixed : (words)load(transposed[quad]);
        }
        switch (matrix->dtype) { EVERY_WIDTH(PACK_CASE) }
    }
}

#define UNPACK_CASE(bits) \
    case bits: \
        EACH(quad, QUADS) quads[quad] = unpack(bits, codes, quad)[lane]; \
        break;

TARGET static void read_quantized(float *out, const struct matrix *matrix, int64_t column) {
    const char *panel = matrix->panels + column / PANEL * quantized_panel_bytes(matrix);
    int64_t half = column % PANEL / LANES, lane = column % LANES, bytes = run_bytes(matrix->dtype);
    const char *codes = panel + start_of(matrix, CODES) + half * bytes / 2;
    bool interleaves = has_subscales(matrix);
    float unit = 1.f / matrix->divisor;
    struct factor_cursor cursors[FACTORS];
    start_cursors(cursors, matrix, panel);
    floats scales[2][2], offsets[2][2] = {0};
    for (int64_t k = 0; k < matrix->depth; k += RUN, codes += bytes) {
        uint32_t quads[QUADS];
        switch (matrix->dtype) { EVERY_WIDTH(UNPACK_CASE) }
        read_factors(scales, cursors + SCALES, 2, RUN / 2);
        read_factors(offsets, cursors + OFFSETS, 2, RUN / 2);
        for (int i = 0; i < min64(RUN, matrix->depth - k); i++) {
            int step = i / (RUN / 2), code = ((uint8_t *)quads)[interleaves ? i / 2 % QUADS * 4 + step * 2 + i % 2 : i];
            float value = ((matrix->has_levels ? matrix->levels[code] : code) - matrix->zero) * unit;
            out[k + i] = value * scales[step][half][lane] + offsets[step][half][lane];
        }
    }
}

#endif
