/* From the file's rows to panels (see formats.h), and back. */
#include "formats.h"

/* Q5_0 and Q5_1 keep column c's fifth bit at bit c. At bit 8 * (c % 4) + c / 4, one shift lines
   up the bits of four columns with their bytes. */
static uint32_t regroup_fifth_bits(uint32_t bits) {
    uint32_t regrouped = 0;
    for (int group = 0; group < 8; group++)
        regrouped |= ((bits >> 4 * group & 15) * 0x00204081 & 0x01010101) << group;
    return regrouped;
}

static uint32_t ungroup_fifth_bits(uint32_t regrouped) {
    uint32_t bits = 0;
    for (int c = 0; c < 32; c++) bits |= (regrouped >> (8 * (c % 4) + c / 4) & 1) << c;
    return bits;
}

INLINE bool has_fifth_bits(enum type type) { return type == Q5_0 || type == Q5_1; }

/* The width of the field at a block's byte `at`. */
INLINE int field_bytes(struct format format, int at) {
    if (at < format.head) return format.head == 1 ? 1 : 2;
    return at < format.bytes - format.tail ? 4 : 2;
}

typedef uint32_t words __attribute__((vector_size(16), aligned(1), may_alias));
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* Four words of each of four rows, turned about. */
INLINE void transpose(const uint8_t *in, size_t stride, uint8_t *out) {
    words a = *(words *)in, b = *(words *)(in + stride);
    words c = *(words *)(in + 2 * stride), d = *(words *)(in + 3 * stride);
    words ab[2] = {PICK(a, b, 0, 4, 1, 5), PICK(a, b, 2, 6, 3, 7)};
    words cd[2] = {PICK(c, d, 0, 4, 1, 5), PICK(c, d, 2, 6, 3, 7)};
    UNROLL for (int i = 0; i < 2; i++) {
        *(words *)(out + 8 * PANEL * i) = PICK(ab[i], cd[i], 0, 1, 4, 5);
        *(words *)(out + 8 * PANEL * i + 4 * PANEL) = PICK(ab[i], cd[i], 2, 3, 6, 7);
    }
}

/* The field at `at` of each row. */
INLINE void gather(const uint8_t *in, size_t stride, int rows, int at, int size, bool regroups, uint8_t *out) {
    UNROLL for (int row = 0; row < rows; row++) {
        uint32_t word = 0;
        memcpy(&word, in + row * stride + at, size);
        if (regroups) word = regroup_fifth_bits(word);
        memcpy(out + at * PANEL + row * size, &word, size);
    }
}

/* One block of each of `rows` rows. */
INLINE void pack_blocks(enum type type, const uint8_t *in, size_t stride, int rows, uint8_t *out) {
    struct format format = FORMATS[type];
    int at = 0, small = field_bytes(format, 0), end = format.bytes - format.tail;
    if (rows < PANEL) memset(out, 0, format.bytes * PANEL);
    for (; at < format.head; at += small) gather(in, stride, rows, at, small, false, out);
    if (has_fifth_bits(type)) gather(in, stride, rows, at, 4, true, out), at += 4;
    int words_start = at;
    /* The last four words may overlap those before them. */
    for (; rows == PANEL && end - words_start >= 16 && at < end; at = least(at + 16, end))
        UNROLL for (int row = 0, from = least(at, end - 16); row < PANEL; row += 4)
            transpose(in + row * stride + from, stride, out + from * PANEL + 4 * row);
    for (; at < end; at += 4) gather(in, stride, rows, at, 4, false, out);
    for (; at < format.bytes; at += 2) gather(in, stride, rows, at, 2, false, out);
}

INLINE void pack_as(enum type type, const uint8_t *source, int rows, int columns, uint8_t *out) {
    size_t bytes = FORMATS[type].bytes, stride = columns / FORMATS[type].columns * bytes;
    for (int first = 0; first < rows; first += PANEL, source += PANEL * stride)
        for (size_t at = 0; at < stride; at += bytes, out += bytes * PANEL)
            if (rows - first >= PANEL) pack_blocks(type, source + at, stride, PANEL, out);
            else pack_blocks(type, source + at, stride, rows - first, out);
}

void pack(enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
#define CASE(T) case T: pack_as(T, source, rows, columns, panels); break;
    switch (type) { FLOAT_TYPES(CASE) QUANTIZED_TYPES(CASE) }
#undef CASE
}

INLINE void unpanel_as(enum type type, const uint8_t *panels, int rows, int columns, uint8_t *out) {
    struct format format = FORMATS[type];
    for (int row = 0; row < rows; row++) {
        const uint8_t *in = panels + row / PANEL * panel_bytes(type, columns);
        for (int c = 0; c < columns; c += format.columns, in += format.bytes * PANEL, out += format.bytes)
            _Pragma("GCC unroll 64") for (int at = 0; at < format.bytes; at += field_bytes(format, at)) {
                uint32_t word = 0, size = field_bytes(format, at);
                memcpy(&word, in + at * PANEL + row % PANEL * size, size);
                if (has_fifth_bits(type) && at == format.head) word = ungroup_fifth_bits(word);
                memcpy(out + at, &word, size);
            }
    }
}

void unpanel(enum type type, const uint8_t *panels, int rows, int columns, uint8_t *rows_out) {
#define CASE(T) case T: unpanel_as(T, panels, rows, columns, rows_out); break;
    switch (type) { FLOAT_TYPES(CASE) QUANTIZED_TYPES(CASE) }
#undef CASE
}
