/* From the file's rows to panels (see formats.h). */
#include "formats.h"

/* Q5_0 and Q5_1 keep column c's fifth bit at bit c. At bit 8 * (c % 4) + c / 4, one shift lines
   up the bits of four columns with their bytes. */
static uint32_t regroup_fifth_bits(uint32_t bits) {
    uint32_t regrouped = 0;
    for (int group = 0; group < 8; group++)
        regrouped |= ((bits >> 4 * group & 15) * 0x00204081 & 0x01010101) << group;
    return regrouped;
}

INLINE void pack_block(enum type type, const uint8_t *block, int row, uint8_t *out) {
    struct format format = FORMATS[type];
    int small = format.head == 1 ? 1 : 2, at = 0;
    for (; at < format.head; at += small) memcpy(out + at * PANEL + row * small, block + at, small);
    for (; at < format.bytes - format.tail; at += 4) {
        uint32_t word;
        memcpy(&word, block + at, 4);
        if ((type == Q5_0 || type == Q5_1) && at == format.head) word = regroup_fifth_bits(word);
        memcpy(out + at * PANEL + row * 4, &word, 4);
    }
    for (; at < format.bytes; at += 2) memcpy(out + at * PANEL + row * 2, block + at, 2);
}

INLINE void pack_as(enum type type, const uint8_t *source, int rows, int columns, uint8_t *out) {
    size_t bytes = FORMATS[type].bytes, blocks = columns / FORMATS[type].columns;
    for (int first = 0; first < rows; first += PANEL)
        for (size_t block = 0; block < blocks; block++, out += bytes * PANEL) {
            if (rows - first < PANEL) memset(out, 0, bytes * PANEL);
            for (int row = 0; row < least(PANEL, rows - first); row++)
                pack_block(type, source + ((first + row) * blocks + block) * bytes, row, out);
        }
}

void pack(enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels) {
#define CASE(T) case T: pack_as(T, source, rows, columns, panels); break;
    switch (type) { FLOAT_TYPES(CASE) QUANTIZED_TYPES(CASE) }
#undef CASE
}
