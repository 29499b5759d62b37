/* The kernels for 64-bit Arm. 12 rows keep 24 of the 32 registers for sums. */
#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
#define LANES 4
#define TILE_ROWS 12
#define BLOCK_ROWS 6
#define VECTOR_REGISTER "w"
#define SPLAT(x) vdupq_n_f32(x)
#define MULTIPLY_ADD(a, b, c) vfmaq_f32(c, a, b)
#define WIDEN_F16(p) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)(p))))
#define WIDEN_INT8(p) vmovl_s8(vld1_s8(p))
#define MULTIPLY_BYTES(codes, x) \
    vpaddq_s16(vmull_s8(vget_low_s8((int8x16_t)(codes)), vget_low_s8((int8x16_t)(x))), \
               vmull_high_s8((int8x16_t)(codes), (int8x16_t)(x)))
#define SIGNED_BYTES
#define MULTIPLY_SHORTS(a, b) vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
#define ADD_PAIRS(x) vpaddlq_s16(x)
#define LOOK_UP_BYTES(table, x) (words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)(x))
#define NARROW_F16(x) vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0)
#define KERNELS neon_kernels
#define KERNELS_NAME "neon"
#include "instantiate.h"
#endif
