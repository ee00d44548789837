/* One small dequantizer per tensor type. Those that index a codebook are in dequantize_iq.h. */

/* The usual 16 bytes: columns 0 to 15 in the low nibbles, 16 to 31 in the high ones. */
INLINE void nibbles(struct source s, int offset, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] = bits_at(s, offset + i % 4 * 4, i / 4 * 4, 4);
}

INLINE void fifth_bits(struct source s, int offset, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= flags_of(word_at(s, offset), i, 4);
}

/* Q4_K and Q5_K: eight scales and eight mins, of six bits each, in twelve bytes. */
INLINE void six_bit_scales(struct source s, int part, struct quants *d) {
    words scales = part < 4 ? bits_at(s, 4, 0, 6) : bits_at(s, 12, 0, 4) | high_bits_at(s, 4, 6, 2, 4);
    words mins = part < 4 ? bits_at(s, 8, 0, 6) : bits_at(s, 12, 4, 4) | high_bits_at(s, 8, 6, 2, 4);
    d->scale[0] = s.scale * byte_of(scales, part % 4);
    d->min[0] = half_at(s, 2) * byte_of(mins, part % 4);
}

INLINE void dequantize_q2_k(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 16 + part / 4 * 32 + 4 * i, part % 4 * 2, 2);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        d->scale[run] = s.scale * byte_of(bits_at(s, n / 4 * 4, 0, 4), n % 4);
        d->min[run] = half_at(s, 82) * byte_of(bits_at(s, n / 4 * 4, 4, 4), n % 4);
    }
}

INLINE void dequantize_q3_k(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 32 + part / 4 * 32 + 4 * i, part % 4 * 2, 2)
                    | high_bits_at(s, 4 * i, part, 1, 2);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        words scales = bits_at(s, 96 + n % 8 / 4 * 4, n / 8 * 4, 4) | high_bits_at(s, 104, n / 4 * 2, 2, 4);
        d->scale[run] = s.scale * (byte_of(scales, n % 4) - 32);
    }
}

INLINE void dequantize_q4_k(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 16 + part / 2 * 32 + 4 * i, part % 2 * 4, 4);
    six_bit_scales(s, part, d);
}

INLINE void dequantize_q5_k(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 48 + part / 2 * 32 + 4 * i, part % 2 * 4, 4)
                    | high_bits_at(s, 16 + 4 * i, part, 1, 4);
    six_bit_scales(s, part, d);
}

INLINE void dequantize_q6_k(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, part / 4 * 64 + part % 2 * 32 + 4 * i, part % 4 / 2 * 4, 4)
                    | high_bits_at(s, 128 + part / 4 * 32 + 4 * i, part % 4 * 2, 2, 4);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        ints scale = (ints)(word_at(s, 192 + n / 4 * 4) << (24 - n % 4 * 8)) >> 24;
        d->scale[run] = s.scale * to_floats(scale);
    }
}

static const int8_t IQ4_LEVELS[16] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE void dequantize_iq4_xs(struct source s, int part, struct quants *d) {
    nibbles(s, 8 + 16 * part, d);
    through_table(IQ4_LEVELS, d);
    words high = load_shorts(s.block + 2 * PANEL + s.row * 2) >> 2 * part & 3;
    words scale = (word_at(s, 4) >> 4 * part & 15) | high << 4;
    d->scale[0] = s.scale * to_floats((ints)scale - 32);
}

/* Twice each 4-bit float, plus 12: unsigned codes multiply faster. */
static const int8_t FP4_LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* Each 16 columns have an 8-bit float for a scale and eight bytes of nibbles. */
INLINE void dequantize_nvfp4(struct source s, int part, struct quants *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 4 + 16 * part + i / 4 * 8 + i % 2 * 4, i % 4 / 2 * 4, 4);
    through_table(FP4_LEVELS, d);
    UNROLL for (int run = 0; run < 2; run++) {
        words scale = number_at(s, 0, 2 * part + run, 8);
        scale &= (words)(scale != 0x7f) & 0x7f; /* llama.cpp reads NaN as 0, and ignores the sign */
        d->scale[run] = small_float(scale, 4, 3) * 0.5f;
    }
}

/* A byte is a fraction of 256 whose first five digits in base 3 are codes. The digits of 32 bytes
   come first, then those of 16 more, then four digits each of the last four bytes. */
INLINE void dequantize_tq1_0(struct source s, int part, struct quants *d) {
    typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
    static const uint16_t POWERS[5] = {1, 3, 9, 27, 81};
    UNROLL for (int i = 0, n = 8 * part; i < 8; i++, n++) {
        shorts bytes = (shorts)word_at(s, n < 40 ? 4 * i : n < 60 ? 32 + i % 4 * 4 : 48);
        uint16_t power = POWERS[n < 40 ? n / 8 : n < 60 ? (n - 40) / 4 : n - 60];
        shorts even = (bytes * power & 255) * 3, odd = ((bytes >> 8) * power & 255) * 3;
        d->codes[i] = (words)(even >> 8 | (odd & 0x300));
    }
}

/* Loads a block's scale. `indices` are what `write_indices` wrote for the same rows. */
INLINE struct source open_block(enum type type, const uint8_t *block, int row, block_indices *indices) {
    struct source s = {block, row, .indices = indices};
    if (type == MXFP4) s.scale = (floats)(load_bytes(block + row) << 23) * 0.5f;
    else if (type == IQ1_M) s.scale = iq1_m_scale(s);
    else if (type != NVFP4) s.scale = half_at(s, FORMATS[type].head ? 0 : FORMATS[type].bytes - FORMATS[type].tail);
    return s;
}

/* Extracts the codes, scales and mins of the `part`th 32 columns of a block. */
INLINE void dequantize(enum type type, struct source s, int part, struct quants *d) {
    d->scale[0] = s.scale; /* unless the type has scales within a block */
    switch (type) {
    case Q8_0: UNROLL for (int i = 0; i < 8; i++) d->codes[i] = word_at(s, 2 + 4 * i); break;
    case Q4_0: nibbles(s, 2, d); break;
    case Q4_1: nibbles(s, 4, d), d->min[0] = -half_at(s, 2); break;
    case Q5_0: nibbles(s, 6, d), fifth_bits(s, 2, d); break;
    case Q5_1: nibbles(s, 8, d), fifth_bits(s, 4, d), d->min[0] = -half_at(s, 2); break;
    case Q2_K: dequantize_q2_k(s, part, d); break;
    case Q3_K: dequantize_q3_k(s, part, d); break;
    case Q4_K: dequantize_q4_k(s, part, d); break;
    case Q5_K: dequantize_q5_k(s, part, d); break;
    case Q6_K: dequantize_q6_k(s, part, d); break;
    case IQ4_NL: nibbles(s, 2, d), through_table(IQ4_LEVELS, d); break;
    case IQ4_XS: dequantize_iq4_xs(s, part, d); break;
    case MXFP4: nibbles(s, 1, d), through_table(FP4_LEVELS, d); break;
    case NVFP4: dequantize_nvfp4(s, part, d); break;
    case Q1_0: UNROLL for (int i = 0; i < 8; i++) d->codes[i] = flags_of(word_at(s, 2 + 4 * part), i, 1); break;
    case Q2_0:
        UNROLL for (int i = 0; i < 8; i++) d->codes[i] = bits_at(s, 2 + 8 * part + i / 4 * 4, i % 4 * 2, 2);
        break;
    case TQ1_0: dequantize_tq1_0(s, part, d); break;
    case TQ2_0:
        UNROLL for (int i = 0; i < 8; i++) d->codes[i] = bits_at(s, part / 4 * 32 + 4 * i, part % 4 * 2, 2);
        break;
    case IQ1_S: dequantize_iq1_s(s, part, d); break;
    case IQ1_M: dequantize_iq1_m(s, part, d); break;
    case IQ2_XXS: dequantize_iq2_xxs(s, part, d); break;
    case IQ2_XS: dequantize_iq2_xs(s, part, d); break;
    case IQ2_S: dequantize_iq2_s(s, part, d); break;
    case IQ3_XXS: dequantize_iq3_xxs(s, part, d); break;
    case IQ3_S: dequantize_iq3_s(s, part, d); break;
    default: __builtin_unreachable();
    }
}

/* Loads LANES consecutive elements of a float type, from the `index`th on. */
INLINE floats load_as(enum type type, const uint8_t *data, size_t index) {
    if (type == F32) return load(data + 4 * index);
    if (type == F8_E4M3) return small_float(load_bytes(data + index), 4, 3);
    return type == F16 ? load_halves(data + 2 * index) : (floats)(load_shorts(data + 2 * index) << 16);
}

/* Dequantizes one row of a matrix to floats. */
static void read_row(const struct matrix *matrix, int row, float *out) {
    struct format format = FORMATS[matrix->type];
    const uint8_t *panel = matrix->data + row / PANEL * panel_bytes(matrix->type, matrix->columns);
    int lane = row % LANES, first = row % PANEL - lane;
    if (!is_quantized(matrix->type)) {
        for (int i = 0; i < matrix->columns; i++)
            out[i] = load_as(matrix->type, panel, (size_t)i * PANEL + first)[lane];
        return;
    }
    block_indices indices;
    for (int column = 0; column < matrix->columns; column += 32) {
        const uint8_t *block = panel + column / format.columns * format.bytes * PANEL;
        int part = column % format.columns / 32;
        if (!part) write_indices(matrix->type, block, first, &indices);
        struct quants d = {0};
        dequantize(matrix->type, open_block(matrix->type, block, first, &indices), part, &d);
        for (int i = 0; i < 32; i++) {
            int8_t code = d.codes[i / 4][lane] >> i % 4 * 8;
            int run = i >= format.run;
            out[column + i] = d.scale[run][lane] * (code - format.zero) - d.min[run][lane];
        }
    }
}
