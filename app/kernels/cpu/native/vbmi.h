/* Codebook look-ups with AVX-512 VBMI, whose byte permutation looks up 64 indices in 64 entries. */

/* Looks up the byte of `table` at each index, whose low and high bytes are given separately. Each
   bit above the sixth chooses between the results for two halves of the table. */
INLINE words permute_bytes(const uint8_t *table, int entries, words low, words high) {
    __m512i found[MAX_ENTRIES / 128];
    __mmask64 upper = _mm512_movepi8_mask((__m512i)(low << 1));
    UNROLL for (int i = 0; i < entries / 128; i++)
        found[i] = _mm512_mask_permutexvar_epi8(
            _mm512_permutexvar_epi8((__m512i)low, (__m512i)load(table + 128 * i)),
            upper, (__m512i)low, (__m512i)load(table + 128 * i + 64));
    UNROLL for (int bit = 7; 1 << bit < entries; bit++) {
        upper = _mm512_movepi8_mask((__m512i)(bit == 7 ? low : high << (15 - bit)));
        UNROLL for (int i = 0; i < entries >> (bit + 1); i++)
            found[i] = _mm512_mask_blend_epi8(upper, found[2 * i], found[2 * i + 1]);
    }
    return (words)found[0];
}

/* Four fields of `bits` bits from bit `first` of each lane, one in each byte. */
INLINE words fields_to_bytes(words x, int first, int bits) {
    uint64_t lane = 0x01010101u * first + 0x03020100u * bits, both = lane | (lane + 0x20202020) << 32;
    return (words)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(both), (__m512i)x) & 0x01010101u * ((1 << bits) - 1);
}

/* Looks up the four indices of each lane. Each entry gives one or two words of `levels`. */
INLINE void permute_levels(enum type type, words low, words high, words *levels) {
    words a = permute_bytes(codebook_of(type)->halves[0], FORMATS[type].entries, low, high);
    words b = permute_bytes(codebook_of(type)->halves[1], FORMATS[type].entries, low, high);
    if (FORMATS[type].entry_columns == 8) {
        UNROLL for (int i = 0; i < 8; i++) levels[i] = fields_to_bytes(i % 2 ? b : a, i / 2 * 8, 2);
        return;
    }
    words even = (a & 0x00ff00ff) | (b << 8 & 0xff00ff00), odd = (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00);
    UNROLL for (int i = 0; i < 4; i++) levels[i] = fields_to_bytes(i % 2 ? odd : even, i / 2 * 16, 4);
}
