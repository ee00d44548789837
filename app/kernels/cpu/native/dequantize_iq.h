/* Dequantizers of the IQ1, IQ2 and IQ3 types. A block holds indices into a codebook, whose entries
   give the levels of four or eight columns. A level and a sign bit pick a code from a table of
   16. */

/* Whether codebook entries are loaded one by one. With VBMI, a permutation looks up many. */
INLINE bool is_gathered(enum type type) {
#ifdef HAS_VBMI
    return false;
#else
    return FORMATS[type].entries;
#endif
}

/* AVX2 takes indices of one byte straight from the block. */
INLINE bool is_read_in_place(enum type type) { return LANES == 8 && FORMATS[type].entries == 256; }

/* Moves the four `bits`-bit numbers that make up each lane into a byte each. */
INLINE words spread_to_bytes(words x, int bits) {
    x = (x | x << (16 - 2 * bits)) & 0x00010001u * ((1 << 2 * bits) - 1);
    return (x | x << (8 - bits)) & 0x01010101u * ((1 << bits) - 1);
}

/* The offset in a block of the low bytes of its `n`th four indices. */
INLINE int index_offset(enum type type, int n) {
    return FORMATS[type].head + n * (type == IQ2_XXS || type == IQ2_XS ? 8 : 4);
}

INLINE words high_index_bytes(enum type type, struct source s, int n) {
    switch (type) {
    case IQ1_S: return spread_to_bytes(number_at(s, 34, n, 16) & 0xfff, 3);
    case IQ1_M: return spread_to_bytes(number_at(s, 32, n, 16), 4) & 0x07070707;
    case IQ2_XS: return spread_to_bytes(word_at(s, 6 + 8 * n) >> 28, 1);
    case IQ2_S: return bits_at(s, 66 + n / 4 * 4, n % 4 * 2, 2);
    case IQ3_S: return flags_of(word_at(s, 66 + n / 8 * 4), n % 8, 0);
    default: return (words){0};
    }
}

/* Writes all of a block's indices to memory, well before `gather` loads them one by one. That is
   quicker than extracting them from a vector, or than loading them just after the store. */
INLINE void write_indices(enum type type, const uint8_t *block, int row, block_indices *out) {
    const int count = is_gathered(type) && !is_read_in_place(type) ? 64 / FORMATS[type].entry_columns : 0;
    struct source s = {block, row};
    UNROLL_PARTS for (int n = 0; n < count; n++) {
        words low = word_at(s, index_offset(type, n)), high = high_index_bytes(type, s, n);
        store((*out)[n][0], (floats)((low & 0x00ff00ff) | (high << 8 & 0xff00ff00)));
        store((*out)[n][1], (floats)((low >> 8 & 0x00ff00ff) | (high & 0xff00ff00)));
    }
}

/* Loads the codebook entries of the `n`th four indices. */
INLINE void gather_entries(enum type type, struct source s, int n, words *entries) {
    const uint32_t *table = codebook_of(type)->words;
#if LANES == 8
    if (is_read_in_place(type)) {
        __m256i found[4];
        UNROLL for (int i = 0; i < 4; i += 2)
            gather_8_twice(table, s.block + index_offset(type, n) * PANEL + s.row * 4 + i, found + i);
        UNROLL for (int i = 0; i < 4; i++) entries[i] = (words)found[i];
        return;
    }
#endif
    UNROLL for (int i = 0; i < 4; i++) entries[i] = gather(table, (*s.indices)[n][i % 2] + i / 2);
}

/* Looks up the codes of 32 columns. Bit 3 of each nibble of `signs[g]` is the sign of a column of
   the `g`th eight, ordered as in a codebook's word. A set sign picks the table's second half. */
INLINE void look_up_codes(enum type type, struct source s, int part, const words *signs, const int8_t *table,
                          struct quants *d) {
    const int count = 8 / FORMATS[type].entry_columns;
#ifdef HAS_VBMI
    UNROLL for (int i = 0, n = count * part; i < count; i++, n++)
        permute_levels(type, word_at(s, index_offset(type, n)), high_index_bytes(type, s, n), d->codes + 4 * i);
#else
    UNROLL for (int i = 0; i < count; i++) gather_entries(type, s, count * part + i, d->codes + 4 * i);
    if (count == 1) UNROLL for (int g = 3; g >= 0; g--) {
        words both = d->codes[g] | (signs[g] & 0x88888888);
        d->codes[2 * g] = both & 0x0f0f0f0f, d->codes[2 * g + 1] = both >> 4 & 0x0f0f0f0f;
    }
#endif
    if (count == 2 || !is_gathered(type))
        UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= signs[i / 2] >> i % 2 * 4 & 0x08080808;
    through_table(table, d);
}

/* The same, with a word of flags for signs. */
INLINE void look_up_signed(enum type type, struct source s, int part, words flags, const int8_t *table,
                           struct quants *d) {
    look_up_codes(type, s, part, (words[4]){flags << 3, flags << 2, flags << 1, flags}, table, d);
}

/* Puts each group's eighth sign, which makes its parity even, in the top nibble of the flags. */
INLINE words with_eighth_signs(words word) {
    words seven = word & 0x0fffffff, parity = seven ^ seven << 16;
    parity ^= parity << 8, parity ^= parity << 4;
    return seven | (parity & 0xf0000000);
}

/* Every IQ type scales a run by an odd number. */
INLINE floats odd_scale(struct source s, words n, float unit) { return s.scale * unit * to_floats((ints)(2 * n + 1)); }

/* An IQ1 weight is -1, 0 or 1, plus or minus an eighth. Codes count in eighths, from -9. */
static const int8_t IQ1_CODES[16] = {2, 10, 18, [8] = 0, 8, 16};
static const int8_t IQ2_CODES[16] = {43 + 8, 43 + 25, 43 + 43, [8] = 43 - 8, 43 - 25, 43 - 43};
/* IQ3_XXS codes count in twos. */
static const int8_t IQ3_XXS_CODES[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
static const int8_t IQ3_S_CODES[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

/* All ones if this bit of the lane is set. */
INLINE words shared_sign(words x, int bit) { return (words)((ints)(x << (31 - bit)) >> 31); }

INLINE void dequantize_iq1_s(struct source s, int part, struct quants *d) {
    words high = number_at(s, 34, part, 16), sign = shared_sign(high, 15); /* indices, scale, sign */
    look_up_codes(IQ1_S, s, part, (words[4]){sign, sign, sign, sign}, IQ1_CODES, d);
    d->scale[0] = odd_scale(s, high >> 12 & 7, 0.125f);
}

/* IQ1_M keeps its float16 scale in the top nibbles of four 16-bit fields. */
INLINE floats iq1_m_scale(struct source s) {
    words a = word_at(s, 48), b = word_at(s, 52);
    return small_float((a >> 12 & 0xf) | (a >> 24 & 0xf0) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000), 5, 10);
}

INLINE void dequantize_iq1_m(struct source s, int part, struct quants *d) {
    words high = number_at(s, 32, part, 16), signs[4]; /* four times 3 index bits and a sign */
    UNROLL for (int g = 0; g < 4; g++) signs[g] = shared_sign(high, 4 * g + 3);
    look_up_codes(IQ1_M, s, part, signs, IQ1_CODES, d);
    words scales = word_at(s, 48 + part / 4 * 4) >> (part % 4 / 2 * 16 + part % 2 * 6);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, scales >> 3 * run & 7, 0.125f);
}

INLINE void dequantize_iq2_xxs(struct source s, int part, struct quants *d) {
    words signs = word_at(s, 6 + 8 * part);
    look_up_signed(IQ2_XXS, s, part, with_eighth_signs(signs), IQ2_CODES, d);
    d->scale[0] = odd_scale(s, signs >> 28, 0.125f);
}

INLINE void dequantize_iq2_xs(struct source s, int part, struct quants *d) {
    look_up_signed(IQ2_XS, s, part, with_eighth_signs(word_at(s, 6 + 8 * part)), IQ2_CODES, d);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, number_at(s, 66, 2 * part + run, 4), 0.125f);
}

INLINE void dequantize_iq2_s(struct source s, int part, struct quants *d) {
    look_up_signed(IQ2_S, s, part, word_at(s, 34 + 4 * part), IQ2_CODES, d);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, number_at(s, 74, 2 * part + run, 4), 0.125f);
}

INLINE void dequantize_iq3_xxs(struct source s, int part, struct quants *d) {
    words signs = word_at(s, 66 + 4 * part);
    look_up_signed(IQ3_XXS, s, part, with_eighth_signs(signs), IQ3_XXS_CODES, d);
    d->scale[0] = odd_scale(s, signs >> 28, 0.5f);
}

INLINE void dequantize_iq3_s(struct source s, int part, struct quants *d) {
    look_up_signed(IQ3_S, s, part, word_at(s, 74 + 4 * part), IQ3_S_CODES, d);
    d->scale[0] = odd_scale(s, number_at(s, 106, part, 4), 1);
}
