/* Gathers that the x86-64 instruction sets share. */
#include <immintrin.h>

#include "common.h"

/* table[indices[2 * lane]] in each of eight lanes. The gather instruction is no faster on AMD, and
   is several times slower on the Intel processors whose microcode mitigates Downfall. */
INLINE __m256i gather_8(const uint32_t *table, const uint16_t *indices) {
#define INSERT(four, first, lane) _mm_insert_epi32(four, table[indices[2 * (first + lane)]], lane)
#define FOUR(first) INSERT(INSERT(INSERT(_mm_cvtsi32_si128(table[indices[2 * first]]), first, 1), first, 2), first, 3)
    return _mm256_set_m128i(FOUR(4), FOUR(0));
#undef FOUR
#undef INSERT
}

/* The same for both bytes at indices[4 * lane]. Loads are the limit, so one fetches both. */
INLINE void gather_8_twice(const uint32_t *table, const uint8_t *indices, __m256i *entries) {
    __m128i fours[2][2];
    UNROLL for (int half = 0; half < 2; half++) {
#define PUT(four, index, lane) four = lane ? _mm_insert_epi32(four, table[index], lane) : _mm_cvtsi32_si128(table[index])
#define LANE(lane) { \
        uint32_t both = indices[16 * half + 4 * lane] | indices[16 * half + 4 * lane + 1] << 8; \
        __asm__("" : "+r"(both)); \
        PUT(fours[0][half], both & 255, lane), PUT(fours[1][half], both >> 8, lane); \
    }
        LANE(0) LANE(1) LANE(2) LANE(3)
#undef LANE
#undef PUT
    }
    UNROLL for (int i = 0; i < 2; i++) entries[i] = _mm256_set_m128i(fours[i][1], fours[i][0]);
}
