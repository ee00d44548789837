/* The kernels for x86-64 processors with AVX2, FMA and F16C. */
#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#include "x86.h"

#define LANES 8
#define UNROLL_PARTS UNROLL
#include "vector.h"

INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats greater(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats lesser(floats a, floats b) { return _mm256_min_ps(a, b); }

INLINE floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_halves(void *to, floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE words load_shorts(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE words load_bytes(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_32_bytes(int8_t *to, const ints *x) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                       _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(bytes, in_order));
}

INLINE words look_up(const int8_t *table, words codes) {
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (words)_mm256_shuffle_epi8(both, (__m256i)codes);
}

INLINE words gather(const uint32_t *table, const uint16_t *indices) { return (words)gather_8(table, indices); }

INLINE ints dot(const words *codes, const int8_t *x, int count, int bits, int32_t x_offset) {
    /* Sums stay in 16 bits for as long as they cannot overflow. */
    int run = imin(count, bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1);
    __m256i total = _mm256_setzero_si256();
    UNROLL for (int first = 0; first < count; first += run) {
        __m256i pairs = _mm256_setzero_si256();
        UNROLL for (int i = first; i < first + run; i++) {
            __m256i w = (__m256i)codes[i], four = (__m256i)repeat_word(x + 4 * i);
            if (bits == 8) four = _mm256_sign_epi8(four, w), w = _mm256_abs_epi8(w);
            pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, four));
            __asm__("" : "+x"(pairs)); /* add as products arrive, or they spill */
        }
        total = _mm256_add_epi32(total, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        __asm__("" : "+x"(total));
    }
    return (ints)total;
}

#define KERNELS avx2_kernels
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
