/* What the x86-64 instruction sets share. */
#include <immintrin.h>

#include "common.h"

/* table[indices[2 * lane]] in each of eight lanes. The gather instruction is no faster on AMD, and is
   several times slower on the Intel processors whose microcode mitigates Downfall. */
INLINE __m256i gather_8(const uint32_t *table, const uint16_t *indices) {
#define INSERT(four, first, lane) _mm_insert_epi32(four, table[indices[2 * (first + lane)]], lane)
#define FOUR(first) INSERT(INSERT(INSERT(_mm_cvtsi32_si128(table[indices[2 * first]]), first, 1), first, 2), first, 3)
    return _mm256_set_m128i(FOUR(4), FOUR(0));
#undef FOUR
#undef INSERT
}
