/* Decoders of the IQ1, IQ2 and IQ3 types. A block holds indices into a codebook, whose entries give
   the levels of four or eight columns. A level and a sign bit then pick a code from a table of 16. */

/* Looks up the four indices of each lane, whose low and high bytes are given apart. Each entry gives
   one or two words of `levels`. */
INLINE void gather_levels(enum type type, words low, words high, words *levels) {
    uint16_t indices[2][2 * LANES]; /* the first and third of each lane; the second and fourth */
    store(indices[0], (floats)((low & 0x00ff00ff) | (high << 8 & 0xff00ff00)));
    store(indices[1], (floats)((low >> 8 & 0x00ff00ff) | (high & 0xff00ff00)));
    __asm__("" : "+m"(indices)); /* loading an index is quicker than extracting it from a vector */
    UNROLL for (int i = 0; i < 4; i++) {
        words entry = gather(codebook_of(type)->words, indices[i % 2] + i / 2);
        if (FORMATS[type].entry_columns == 4) levels[i] = entry;
        else levels[2 * i] = entry & 0x0f0f0f0f, levels[2 * i + 1] = entry >> 4 & 0x0f0f0f0f;
    }
}

INLINE void look_up_levels(enum type type, words low, words high, words *levels) {
#ifdef HAS_VBMI
    permute_levels(type, low, high, levels);
#else
    gather_levels(type, low, high, levels);
#endif
}

/* Moves the four `bits`-bit numbers that make up each lane into a byte each. */
INLINE words spread_to_bytes(words x, int bits) {
    x = (x | x << (16 - 2 * bits)) & 0x00010001u * ((1 << 2 * bits) - 1);
    return (x | x << (8 - bits)) & 0x01010101u * ((1 << bits) - 1);
}

/* Turns levels into codes. The second half of the table serves the columns whose sign flag is set. */
INLINE void apply_signs(const int8_t *table, words signs, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= flags_of(signs, i, 3);
    through_table(table, d);
}

/* Fills the top nibble of a word of flags with each group's eighth sign, which makes its parity even. */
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
/* These count in twos. */
static const int8_t IQ3_XXS_CODES[16] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
static const int8_t IQ3_S_CODES[16] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};

/* Sets bit 3 of every byte if this bit of the lane is set. */
INLINE words shared_sign(words x, int bit) { return (words)((ints)(x << (31 - bit)) >> 31) & 0x08080808; }

INLINE void decode_iq1_s(struct source s, int part, struct decoded *d) {
    words high = number_at(s, 34, part, 16); /* four times 3 index bits, a scale, and a sign */
    look_up_levels(IQ1_S, word_at(s, 2 + 4 * part), spread_to_bytes(high & 0xfff, 3), d->codes);
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= shared_sign(high, 15);
    through_table(IQ1_CODES, d);
    d->scale[0] = odd_scale(s, high >> 12 & 7, 0.125f);
}

/* IQ1_M keeps its float16 scale in the top nibbles of four 16-bit fields. */
INLINE floats iq1_m_scale(struct source s) {
    words a = word_at(s, 48), b = word_at(s, 52);
    return small_float((a >> 12 & 0xf) | (a >> 24 & 0xf0) | (b >> 4 & 0xf00) | (b >> 16 & 0xf000), 5, 10);
}

INLINE void decode_iq1_m(struct source s, int part, struct decoded *d) {
    words high = number_at(s, 32, part, 16); /* four times 3 index bits and a sign */
    look_up_levels(IQ1_M, word_at(s, 4 * part), spread_to_bytes(high, 4) & 0x07070707, d->codes);
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= shared_sign(high, i / 2 * 4 + 3);
    through_table(IQ1_CODES, d);
    words scales = word_at(s, 48 + part / 4 * 4) >> (part % 4 / 2 * 16 + part % 2 * 6);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, scales >> 3 * run & 7, 0.125f);
}

INLINE void decode_iq2_xxs(struct source s, int part, struct decoded *d) {
    words signs = word_at(s, 6 + 8 * part);
    look_up_levels(IQ2_XXS, word_at(s, 2 + 8 * part), (words){0}, d->codes);
    apply_signs(IQ2_CODES, with_eighth_signs(signs), d);
    d->scale[0] = odd_scale(s, signs >> 28, 0.125f);
}

INLINE void decode_iq2_xs(struct source s, int part, struct decoded *d) {
    words signs = word_at(s, 6 + 8 * part);
    look_up_levels(IQ2_XS, word_at(s, 2 + 8 * part), spread_to_bytes(signs >> 28, 1), d->codes);
    apply_signs(IQ2_CODES, with_eighth_signs(signs), d);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, number_at(s, 66, 2 * part + run, 4), 0.125f);
}

INLINE void decode_iq2_s(struct source s, int part, struct decoded *d) {
    look_up_levels(IQ2_S, word_at(s, 2 + 4 * part), spread_to_bytes(number_at(s, 66, part, 8), 2), d->codes);
    apply_signs(IQ2_CODES, word_at(s, 34 + 4 * part), d);
    UNROLL for (int run = 0; run < 2; run++) d->scale[run] = odd_scale(s, number_at(s, 74, 2 * part + run, 4), 0.125f);
}

INLINE void decode_iq3_xxs(struct source s, int part, struct decoded *d) {
    words signs = word_at(s, 66 + 4 * part);
    UNROLL for (int half = 0; half < 2; half++)
        look_up_levels(IQ3_XXS, word_at(s, 2 + 8 * part + 4 * half), (words){0}, d->codes + 4 * half);
    apply_signs(IQ3_XXS_CODES, with_eighth_signs(signs), d);
    d->scale[0] = odd_scale(s, signs >> 28, 0.5f);
}

INLINE void decode_iq3_s(struct source s, int part, struct decoded *d) {
    UNROLL for (int half = 0; half < 2; half++) {
        words high = spread_to_bytes(number_at(s, 66, 2 * part + half, 4), 1);
        look_up_levels(IQ3_S, word_at(s, 2 + 8 * part + 4 * half), high, d->codes + 4 * half);
    }
    apply_signs(IQ3_S_CODES, word_at(s, 74 + 4 * part), d);
    d->scale[0] = odd_scale(s, number_at(s, 106, part, 4), 1);
}
