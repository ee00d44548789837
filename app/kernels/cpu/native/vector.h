/* Vectors of LANES lanes. Each instruction set defines the primitives declared here, and the
   kernels are written in terms of those alone. */
#include "common.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES))); /* often four bytes a lane */

INLINE floats fused(floats a, floats b, floats c); /* a * b + c */
INLINE floats greater(floats a, floats b);         /* b, if either is not a number */
INLINE floats lesser(floats a, floats b);
INLINE floats load_halves(const void *from);
INLINE void store_halves(void *to, floats x); /* x is within float16's range */
INLINE words load_shorts(const void *from);
INLINE words load_bytes(const void *from);
INLINE void store_32_bytes(int8_t *to, const ints *x);
static words look_up(const int8_t *table, words codes); /* each byte, in a table of 16 */
/* table[indices[2 * lane]] in each lane. */
INLINE words gather(const uint32_t *table, const uint16_t *indices);
/* In each lane, the sum of `count` times four codes of `bits` bits, each times its byte of x.
   With 8 bits, `x_offset` is -128 times the sum of those bytes. */
INLINE ints dot(const words *codes, const int8_t *x, int count, int bits, int32_t x_offset);

INLINE floats repeat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }

INLINE words repeat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, 4);
    return word + (words){0};
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

INLINE ints lane_numbers(void) {
    ints numbers = {0};
    UNROLL for (int i = 0; i < LANES; i++) numbers[i] = i;
    return numbers;
}

INLINE floats load(const void *from) {
    floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, floats x) { memcpy(to, &x, sizeof x); }

/* Loads the end of a row, where `left` floats remain. The lanes beyond are zero. */
INLINE floats load_some(const float *from, int left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float some[LANES] = {0};
    for (int i = 0; i < left; i++) some[i] = from[i];
    return load(some);
}

INLINE void store_some(float *to, floats x, int left) {
    if (__builtin_expect(left >= LANES, 1)) return store(to, x);
    for (int i = 0; i < left; i++) to[i] = x[i];
}

/* Swaps lanes whose numbers differ in the given bit. */
#if LANES == 16
#define SWAP(x, bit) \
    (floats){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit], x[4 ^ bit], x[5 ^ bit], x[6 ^ bit], x[7 ^ bit], \
             x[8 ^ bit], x[9 ^ bit], x[10 ^ bit], x[11 ^ bit], x[12 ^ bit], x[13 ^ bit], x[14 ^ bit], x[15 ^ bit]}
#elif LANES == 8
#define SWAP(x, bit) \
    (floats){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit], x[4 ^ bit], x[5 ^ bit], x[6 ^ bit], x[7 ^ bit]}
#else
#define SWAP(x, bit) (floats){x[0 ^ bit], x[1 ^ bit], x[2 ^ bit], x[3 ^ bit]}
#endif

INLINE float sum_of(floats x) {
    UNROLL for (int bit = LANES / 2; bit; bit /= 2) x += SWAP(x, bit);
    return x[0];
}

INLINE float max_of(floats x) {
    UNROLL for (int bit = LANES / 2; bit; bit /= 2) x = greater(x, SWAP(x, bit));
    return x[0];
}
