/* The kernels for 64-bit Arm processors with the dot product extension. */
#if defined(__aarch64__)
#if !defined(__clang__)
#pragma GCC target("arch=armv8.2-a+dotprod")
#endif

#include <arm_neon.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

#define LANES 4
#define UNROLL_PARTS UNROLL
#include "vector.h"

INLINE floats fused(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }
INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }

INLINE floats load_halves(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE void store_halves(void *to, floats x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
INLINE words load_shorts(const void *from) { return (words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE words load_bytes(const void *from) {
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)repeat_word(from)))));
}

INLINE void store_32_bytes(int8_t *to, const ints *x) {
    UNROLL for (int i = 0; i < 8; i += 2)
        vst1_s8(to + 4 * i, vmovn_s16(vuzp1q_s16((int16x8_t)x[i], (int16x8_t)x[i + 1])));
}

INLINE words look_up(const int8_t *table, words codes) {
    return (words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

INLINE words gather(const uint32_t *table, const uint16_t *indices) {
    return (words){table[indices[0]], table[indices[2]], table[indices[4]], table[indices[6]]};
}

/* Unsigned codes stay below 128, so one signed instruction serves all. */
INLINE ints dot(const words *codes, const int8_t *x, int count, int bits, int32_t x_offset) {
    int32x4_t total = vdupq_n_s32(0);
    UNROLL for (int i = 0; i < count; i += 4) {
        int8x16_t sixteen = vld1q_s8(x + 4 * i);
        total = vdotq_laneq_s32(total, (int8x16_t)codes[i], sixteen, 0);
        total = vdotq_laneq_s32(total, (int8x16_t)codes[i + 1], sixteen, 1);
        total = vdotq_laneq_s32(total, (int8x16_t)codes[i + 2], sixteen, 2);
        total = vdotq_laneq_s32(total, (int8x16_t)codes[i + 3], sixteen, 3);
    }
    return (ints)total;
}

#define KERNELS neon_kernels
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
