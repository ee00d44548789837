/* What the x86-64 instruction sets share. */
#include <immintrin.h>

#include "common.h"

/* table[indices[2 * lane]] in each of eight lanes. The gather instruction is no faster on AMD, and is
   several times slower on the Intel processors whose microcode mitigates Downfall. */
INLINE __m256i gather_8(const uint32_t *table, const uint16_t *indices) {
#define ENTRY(lane) _mm256_castps_si256(_mm256_broadcast_ss((const float *)table + indices[2 * (lane)]))
#define TWO(lane) _mm256_blend_epi32(ENTRY(lane), ENTRY(lane + 1), 0xaa)
#define FOUR(lane) _mm256_blend_epi32(TWO(lane), TWO(lane + 2), 0xcc)
    return _mm256_blend_epi32(FOUR(0), FOUR(4), 0xf0);
#undef FOUR
#undef TWO
#undef ENTRY
}
