/* Reading the fields of a block of a panel. Offsets are those of a block in the file. */

/* The codes of 32 columns of LANES rows, with each run's scale and min (see `struct format`). */
struct quants {
    words codes[8];
    floats scale[2], min[2];
};

/* A block's codebook indices for LANES rows: [word][index % 2][lane][index / 2]. */
typedef uint16_t block_indices[16][2][2 * LANES];

/* A block of a panel, the first of the rows to read, and those rows' scales and indices. */
struct source { const uint8_t *block; int row; floats scale; block_indices *indices; };

INLINE words word_at(struct source s, int offset) {
    return (words)load(s.block + offset * PANEL + s.row * 4);
}

INLINE floats half_at(struct source s, int offset) {
    return load_halves(s.block + offset * PANEL + s.row * 2);
}

/* Bits [shift, shift + count) of each of a word's four bytes. */
INLINE words bits_at(struct source s, int offset, int shift, int count) {
    return word_at(s, offset) >> shift & 0x01010101u * ((1 << count) - 1);
}

/* The same bits of a word, moved to start at bit `to`. */
INLINE words moved_bits(words word, int shift, int count, int to) {
    word = shift > to ? word >> (shift - to) : word << (to - shift);
    return word & 0x01010101u * ((1 << count) - 1) << to;
}

INLINE words high_bits_at(struct source s, int offset, int shift, int count, int to) {
    return moved_bits(word_at(s, offset), shift, count, to);
}

INLINE floats byte_of(words word, int index) { return to_floats((ints)(word >> 8 * index & 255)); }

/* The `index`th of the `bits`-bit numbers that are packed from `offset` on. */
INLINE words number_at(struct source s, int offset, int index, int bits) {
    return word_at(s, offset + index * bits / 32 * 4) >> index * bits % 32 & ((1 << bits) - 1);
}

/* A word of flags has one bit for each of 32 columns. Returns the bit, in each byte, that belongs
   to `codes[i]`. */
INLINE int flag_bit(int i) { return i % 2 * 4 + i / 2; }

/* The flags of `codes[i]`, each moved to bit `to` of its code's byte. */
INLINE words flags_of(words flags, int i, int to) { return moved_bits(flags, flag_bit(i), 1, to); }

INLINE void through_table(const int8_t *table, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] = look_up(table, d->codes[i]);
}

/* Converts a small float format: a sign, then exponent and mantissa bits. Infinities and NaN come
   out as large numbers. No value passes through a subnormal float32, which would be slow. */
INLINE floats small_float(words x, int exponent_bits, int mantissa_bits) {
    int bits = exponent_bits + mantissa_bits, bias = (1 << (exponent_bits - 1)) - 1;
    floats normal = (floats)(((x & ((1 << bits) - 1)) << (23 - mantissa_bits)) + ((127 - bias) << 23));
    floats magnitude = lesser(normal, fused(normal, repeat(2), repeat(-2.f / (1 << bias))));
    return (floats)((words)magnitude | (x << (31 - bits) & 0x80000000));
}
