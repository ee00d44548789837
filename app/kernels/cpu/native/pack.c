/* Packs the file's rows into panels (see formats.h), and unpacks them again. */
#include "formats.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

struct codebook codebooks[IQ3_S - IQ1_S + 1];

void set_codebook(enum type type, const int8_t *values) {
    int width = FORMATS[type].entry_columns, count = FORMATS[type].entries * width, half = width / 2;
    uint8_t is_used[256] = {0}, levels[256];
    for (int i = 0; i < count; i++) is_used[values[i] + 128] = 1;
    for (int value = 0, level = 0; value < 256; level += is_used[value++]) levels[value] = level;
    struct codebook book = {0};
    for (int i = 0; i < count; i++) {
        int entry = i / width, c = i % width, level = levels[values[i] + 128];
        book.words[entry] |= level << (c % 4 * 8 + c / 4 * 4);
        book.halves[c / half][entry] |= level << c % half * (8 / half);
    }
    *codebook_of(type) = book;
}

typedef uint32_t words __attribute__((vector_size(16), aligned(1), may_alias));

/* Swaps the bits under `mask` with those `distance` above them. */
INLINE words swap_bits(words x, uint32_t mask, int distance) {
    words differing = (x ^ x >> distance) & mask;
    return x ^ differing ^ differing << distance;
}

/* Moves the bit of column c to byte c % 4, so that one shift lines up the bits of four columns with
   their codes. Its place in that byte is `flag_bit(c / 4)`. This function is its own inverse. */
INLINE words transpose_flags(words x) { return swap_bits(swap_bits(x, 0x0000cccc, 14), 0x00aa00aa, 7); }

/* The same for two bits a column: column c moves to bits 2 * (c / 4) of byte c % 4. */
INLINE words transpose_pairs(words x) { return swap_bits(swap_bits(x, 0x0000f0f0, 12), 0x00cc00cc, 6); }

/* IQ2_XXS and IQ3_XXS pack four groups of seven signs below a 4-bit scale. The signs become flags,
   and the scale stays in the top nibble, which is where the eighth signs would go. */
INLINE words regroup_seven_signs(words x, bool undo) {
    words out = {0};
    if (undo) x = transpose_flags(x);
    UNROLL for (int group = 0; group < 4; group++)
        out |= undo ? (x >> 8 * group & 127) << 7 * group | (x >> (8 * group + 7) & 1) << (28 + group)
                    : (x >> 7 * group & 127) << 8 * group | (x >> (28 + group) & 1) << (8 * group + 7);
    return undo ? out : transpose_flags(out);
}

/* IQ2_XS has a 9-bit index and seven signs in each 16 bits. Two such words become one of the low
   index bytes, and one of flags with the ninth bits in its top nibble. */
INLINE void regroup_iq2_xs(words *first, words *second, bool undo) {
    words a = *first, b = *second;
    if (undo) {
        b = transpose_flags(b), b = (b << 1 & 0xfefefefe) | (b >> 7 & 0x01010101);
        *first = swap_bits((a & 0xffff) | b << 16, 0xff00, 8);
        *second = swap_bits(a >> 16 | (b & 0xffff0000), 0xff00, 8);
    } else {
        a = swap_bits(a, 0xff00, 8), b = swap_bits(b, 0xff00, 8);
        words high = a >> 16 | (b & 0xffff0000);
        *first = (a & 0xffff) | b << 16;
        *second = transpose_flags((high >> 1 & 0x7f7f7f7f) | (high << 7 & 0x80808080));
    }
}

/* Rearranges the bits of one block of a panel in place, into the order quickest to dequantize. */
INLINE void regroup(enum type type, uint8_t *block, bool undo) {
#define EACH(offset, step, count) \
    for (int n = 0; n < count; n++) \
        for (words *x = (words *)(block + (offset + n * step) * PANEL), *end = x + PANEL / 4; x < end; x++)
    switch (type) {
    case Q5_0: case Q5_1: EACH(FORMATS[type].head, 4, 1) *x = transpose_flags(*x); break;
    case Q1_0: EACH(2, 4, 4) *x = transpose_flags(*x); break;
    case Q2_0: EACH(2, 4, 4) *x = transpose_pairs(*x); break;
    case IQ2_XXS: EACH(6, 8, 8) *x = regroup_seven_signs(*x, undo); break;
    case IQ2_XS: EACH(2, 8, 8) regroup_iq2_xs(x, x + PANEL / 4, undo); break;
    case IQ2_S: EACH(34, 4, 10) *x = n < 8 ? transpose_flags(*x) : transpose_pairs(*x); break;
    case IQ3_XXS: EACH(66, 4, 8) *x = regroup_seven_signs(*x, undo); break;
    case IQ3_S: EACH(66, 4, 10) *x = transpose_flags(*x); break;
    default: break;
    }
#undef EACH
}

/* The width of the field at a block's byte `at`. */
INLINE int field_bytes(struct format format, int at) {
    if (at < format.head) return format.head == 1 ? 1 : 2;
    return at < format.bytes - format.tail ? 4 : 2;
}

#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* Transposes four words of each of a panel's rows. */
typedef void (*transposer)(const uint8_t *in, size_t stride, uint8_t *out);

INLINE void transpose(const uint8_t *in, size_t stride, uint8_t *out) {
    UNROLL for (int row = 0; row < PANEL; row += 4, in += 4 * stride, out += 16) {
        words a = *(words *)in, b = *(words *)(in + stride);
        words c = *(words *)(in + 2 * stride), d = *(words *)(in + 3 * stride);
        words ab[2] = {PICK(a, b, 0, 4, 1, 5), PICK(a, b, 2, 6, 3, 7)};
        words cd[2] = {PICK(c, d, 0, 4, 1, 5), PICK(c, d, 2, 6, 3, 7)};
        UNROLL for (int i = 0; i < 2; i++) {
            *(words *)(out + 8 * PANEL * i) = PICK(ab[i], cd[i], 0, 1, 4, 5);
            *(words *)(out + 8 * PANEL * i + 4 * PANEL) = PICK(ab[i], cd[i], 2, 3, 6, 7);
        }
    }
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f")))

/* Each 16 bytes of a wide vector take the same steps, on four rows of their own. */
#define TRANSPOSE_LANES(BITS, rows, out) \
    __m##BITS##i ab[2] = {_mm##BITS##_unpacklo_epi32(rows[0], rows[1]), _mm##BITS##_unpackhi_epi32(rows[0], rows[1])}; \
    __m##BITS##i cd[2] = {_mm##BITS##_unpacklo_epi32(rows[2], rows[3]), _mm##BITS##_unpackhi_epi32(rows[2], rows[3])}; \
    UNROLL for (int i = 0; i < 2; i++) { \
        _mm##BITS##_storeu_si##BITS((void *)(out + 8 * PANEL * i), _mm##BITS##_unpacklo_epi64(ab[i], cd[i])); \
        _mm##BITS##_storeu_si##BITS((void *)(out + 8 * PANEL * i + 4 * PANEL), _mm##BITS##_unpackhi_epi64(ab[i], cd[i])); \
    }
#define ROW(number) _mm_loadu_si128((const void *)(in + (number) * stride))

AVX2 INLINE void transpose_avx2(const uint8_t *in, size_t stride, uint8_t *out) {
    UNROLL for (int row = 0; row < PANEL; row += 8, out += 32) {
        __m256i rows[4];
        UNROLL for (int r = 0; r < 4; r++) rows[r] = _mm256_set_m128i(ROW(row + r + 4), ROW(row + r));
        TRANSPOSE_LANES(256, rows, out)
    }
}

AVX512 INLINE void transpose_avx512(const uint8_t *in, size_t stride, uint8_t *out) {
    __m512i rows[4];
    UNROLL for (int r = 0; r < 4; r++) {
        rows[r] = _mm512_inserti32x4(_mm512_castsi128_si512(ROW(r)), ROW(r + 4), 1);
        rows[r] = _mm512_inserti32x4(_mm512_inserti32x4(rows[r], ROW(r + 8), 2), ROW(r + 12), 3);
    }
    TRANSPOSE_LANES(512, rows, out)
}
#endif

/* Copies the field at byte `at` of each row into the panel. */
INLINE void gather(const uint8_t *in, size_t stride, int rows, int at, int size, uint8_t *out) {
    UNROLL for (int row = 0; row < rows; row++) memcpy(out + at * PANEL + row * size, in + row * stride + at, size);
}

/* Packs one block of each of `rows` rows. */
INLINE void pack_blocks(enum type type, const uint8_t *in, size_t stride, int rows, uint8_t *out, transposer words_of) {
    struct format format = FORMATS[type];
    int at = 0, small = field_bytes(format, 0), end = format.bytes - format.tail;
    if (rows < PANEL) memset(out, 0, format.bytes * PANEL);
    for (; at < format.head; at += small) gather(in, stride, rows, at, small, out);
    /* The last four words may overlap those before them. */
    for (; rows == PANEL && end - format.head >= 16 && at < end; at = imin(at + 16, end))
        words_of(in + imin(at, end - 16), stride, out + imin(at, end - 16) * PANEL);
    for (; at < end; at += 4) gather(in, stride, rows, at, 4, out);
    for (; at < format.bytes; at += 2) gather(in, stride, rows, at, 2, out);
    regroup(type, out, false);
}

INLINE void pack_as(enum type type, const uint8_t *source, int rows, int columns, uint8_t *out, transposer words_of) {
    size_t bytes = FORMATS[type].bytes, stride = columns / FORMATS[type].columns * bytes;
    for (int first = 0; first < rows; first += PANEL, source += PANEL * stride)
        for (size_t at = 0; at < stride; at += bytes, out += bytes * PANEL)
            if (rows - first >= PANEL) pack_blocks(type, source + at, stride, PANEL, out, words_of);
            else pack_blocks(type, source + at, stride, rows - first, out, words_of);
}

#define PACKER(NAME, TRANSPOSE) \
    void NAME(enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels) { \
        const transposer words_of = TRANSPOSE; \
        switch (type) { FLOAT_TYPES(CASE) QUANTIZED_TYPES(CASE) } \
    }
#define CASE(T) case T: pack_as(T, source, rows, columns, panels, words_of); break;
PACKER(pack, transpose)
#if defined(__x86_64__)
AVX2 static PACKER(pack_avx2, transpose_avx2)
AVX512 static PACKER(pack_avx512, transpose_avx512)
#endif
#undef CASE

void pack_with(int lanes, enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
#if defined(__x86_64__)
    (lanes == 16 ? pack_avx512 : lanes == 8 ? pack_avx2 : pack)(type, source, rows, columns, panels);
#else
    pack(type, source, rows, columns, panels);
#endif
}

INLINE void unpanel_as(enum type type, const uint8_t *panels, int rows, int columns, uint8_t *out) {
    struct format format = FORMATS[type];
    size_t stride = columns / format.columns * format.bytes;
    for (int first = 0; first < rows; first += PANEL, out += PANEL * stride)
        for (size_t start = 0; start < stride; start += format.bytes, panels += format.bytes * PANEL) {
            uint8_t block[256 * PANEL];
            regroup(type, memcpy(block, panels, format.bytes * PANEL), true);
            for (int row = 0; row < imin(PANEL, rows - first); row++)
                _Pragma("GCC unroll 64") for (int at = 0; at < format.bytes; at += field_bytes(format, at)) {
                    int size = field_bytes(format, at);
                    memcpy(out + row * stride + start + at, block + at * PANEL + row * size, size);
                }
        }
}

void unpanel(enum type type, const uint8_t *panels, int rows, int columns, uint8_t *rows_out) {
#define CASE(T) case T: unpanel_as(T, panels, rows, columns, rows_out); break;
    switch (type) { FLOAT_TYPES(CASE) QUANTIZED_TYPES(CASE) }
#undef CASE
}
