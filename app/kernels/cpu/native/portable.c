/* The kernels in plain C, for any processor. The compiler vectorizes what it can. */
#define LANES 4
#define UNROLL_PARTS ROLLED /* unrolled, this file takes minutes to compile */
#include "vector.h"

INLINE floats fused(floats a, floats b, floats c) { return a * b + c; }
INLINE floats greater(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats lesser(floats a, floats b) { return choose(a < b, a, b); }

INLINE words load_shorts(const void *from) {
    uint16_t shorts[LANES];
    memcpy(shorts, from, sizeof shorts);
    return (words){shorts[0], shorts[1], shorts[2], shorts[3]};
}

INLINE words load_bytes(const void *from) {
    const uint8_t *bytes = from;
    return (words){bytes[0], bytes[1], bytes[2], bytes[3]};
}

INLINE floats load_halves(const void *from) {
    words half = load_shorts(from), magnitude = (half & 0x7fff) << 13;
    words finite = (words)((floats)magnitude * 0x1p112f); /* moves the exponent's bias */
    words special = (words)(magnitude >= 0x0f800000) & 0x7f800000;
    return (floats)(finite | special | (half & 0x8000) << 16);
}

INLINE void store_halves(void *to, floats x) {
    words magnitude = (words)x & 0x7fffffff;
    /* Adding 0.5 rounds a subnormal half into the low bits. Ties go to even either way. */
    words small = (words)((floats)magnitude + 0.5f) - 0x3f000000;
    words normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    words half = (words)choose((floats)magnitude < 0x1p-14f, (floats)small, (floats)normal);
    half |= (words)x >> 16 & 0x8000;
    uint16_t shorts[LANES] = {half[0], half[1], half[2], half[3]};
    memcpy(to, shorts, sizeof shorts);
}

INLINE void store_32_bytes(int8_t *to, const ints *x) {
    for (int i = 0; i < 32; i++) to[i] = x[i / LANES][i % LANES];
}

static __attribute__((noinline)) words look_up(const int8_t *table, words codes) {
    uint8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++) bytes[i] = table[bytes[i]];
    memcpy(&codes, bytes, sizeof codes);
    return codes;
}

INLINE words gather(const uint32_t *table, const uint16_t *indices) {
    return (words){table[indices[0]], table[indices[2]], table[indices[4]], table[indices[6]]};
}

INLINE ints dot(const words *codes, const int8_t *x, int count, int bits, int32_t x_offset) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    ints total = {0};
    UNROLL_PARTS for (int i = 0; i < count; i++) {
        shorts w = (shorts)codes[i], four = (shorts)repeat_word(x + 4 * i);
        ints pairs = (ints)((w << 8 >> 8) * (four << 8 >> 8) + (w >> 8) * (four >> 8));
        total += (pairs << 16 >> 16) + (pairs >> 16);
    }
    return total;
}

#define KERNELS portable_kernels
#include "kernels.h"

void unpack(const struct matrix *matrix, const int32_t *rows, int count, float *out) {
    for (int i = 0; i < count; i++) read_row(matrix, rows[i], out + (size_t)i * matrix->columns);
}
