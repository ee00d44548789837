/* One small decoder per tensor type. Offsets are those of a block in the file. */

/* 32 columns of LANES rows: weight = scale * code - min, with a scale and a min for each run. */
struct decoded {
    words codes[8];
    floats scale[2], min[2];
};

/* A block of a panel, and the first of the rows to read. */
struct source { const uint8_t *block; int row; };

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

/* The same bits, moved up to start at bit `to`. */
INLINE words high_bits_at(struct source s, int offset, int shift, int count, int to) {
    words word = word_at(s, offset);
    word = shift > to ? word >> (shift - to) : word << (to - shift);
    return word & 0x01010101u * ((1 << count) - 1) << to;
}

INLINE floats byte_of(words word, int index) { return to_floats((ints)(word >> 8 * index & 255)); }

/* The usual 16 bytes: columns 0 to 15 in the low nibbles, 16 to 31 in the high ones. */
INLINE void nibbles(struct source s, int offset, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] = bits_at(s, offset + i % 4 * 4, i / 4 * 4, 4);
}

INLINE void fifth_bits(struct source s, int offset, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] |= high_bits_at(s, offset, i, 1, 4);
}

INLINE void through_table(const int8_t *table, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++) d->codes[i] = look_up(table, d->codes[i]);
}

/* For a type whose codes are centred on `zero`. */
INLINE void centred(floats scale, float zero, int run, struct decoded *d) {
    d->scale[run] = scale, d->min[run] = scale * zero;
}

/* Q4_K and Q5_K: eight scales and eight mins, of six bits each, in twelve bytes. */
INLINE void six_bit_scales(struct source s, int part, struct decoded *d) {
    words scales = part < 4 ? bits_at(s, 4, 0, 6) : bits_at(s, 12, 0, 4) | high_bits_at(s, 4, 6, 2, 4);
    words mins = part < 4 ? bits_at(s, 8, 0, 6) : bits_at(s, 12, 4, 4) | high_bits_at(s, 8, 6, 2, 4);
    d->scale[0] = half_at(s, 0) * byte_of(scales, part % 4);
    d->min[0] = half_at(s, 2) * byte_of(mins, part % 4);
}

INLINE void decode_q2_k(struct source s, int part, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 16 + part / 4 * 32 + 4 * i, part % 4 * 2, 2);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        d->scale[run] = half_at(s, 80) * byte_of(bits_at(s, n / 4 * 4, 0, 4), n % 4);
        d->min[run] = half_at(s, 82) * byte_of(bits_at(s, n / 4 * 4, 4, 4), n % 4);
    }
}

INLINE void decode_q3_k(struct source s, int part, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 32 + part / 4 * 32 + 4 * i, part % 4 * 2, 2)
                    | high_bits_at(s, 4 * i, part, 1, 2);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        words scales = bits_at(s, 96 + n % 8 / 4 * 4, n / 8 * 4, 4) | high_bits_at(s, 104, n / 4 * 2, 2, 4);
        centred(half_at(s, 108) * (byte_of(scales, n % 4) - 32), 4, run, d);
    }
}

INLINE void decode_q4_k(struct source s, int part, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 16 + part / 2 * 32 + 4 * i, part % 2 * 4, 4);
    six_bit_scales(s, part, d);
}

INLINE void decode_q5_k(struct source s, int part, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, 48 + part / 2 * 32 + 4 * i, part % 2 * 4, 4)
                    | high_bits_at(s, 16 + 4 * i, part, 1, 4);
    six_bit_scales(s, part, d);
}

INLINE void decode_q6_k(struct source s, int part, struct decoded *d) {
    UNROLL for (int i = 0; i < 8; i++)
        d->codes[i] = bits_at(s, part / 4 * 64 + part % 2 * 32 + 4 * i, part % 4 / 2 * 4, 4)
                    | high_bits_at(s, 128 + part / 4 * 32 + 4 * i, part % 4 * 2, 2, 4);
    UNROLL for (int run = 0, n = 2 * part; run < 2; run++, n++) {
        ints scale = (ints)(word_at(s, 192 + n / 4 * 4) << (24 - n % 4 * 8)) >> 24;
        centred(half_at(s, 208) * to_floats(scale), 32, run, d);
    }
}

static const int8_t IQ4_LEVELS[16] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

INLINE void decode_iq4_xs(struct source s, int part, struct decoded *d) {
    nibbles(s, 8 + 16 * part, d);
    through_table(IQ4_LEVELS, d);
    words high = load_shorts(s.block + 2 * PANEL + s.row * 2) >> 2 * part & 3;
    words scale = (word_at(s, 4) >> 4 * part & 15) | high << 4;
    d->scale[0] = half_at(s, 0) * to_floats((ints)scale - 32);
}

INLINE void decode_mxfp4(struct source s, struct decoded *d) {
    /* Twice each 4-bit float, plus 12: unsigned codes multiply faster. */
    static const int8_t LEVELS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    nibbles(s, 1, d);
    through_table(LEVELS, d);
    centred((floats)(load_bytes(s.block + s.row) << 23) * 0.5f, 12, 0, d);
}

/* The `part`th 32 columns of a block. Types with signed codes have no min. */
INLINE void decode(enum type type, struct source s, int part, struct decoded *d) {
    switch (type) {
    case Q8_0:
        UNROLL for (int i = 0; i < 8; i++) d->codes[i] = word_at(s, 2 + 4 * i);
        d->scale[0] = half_at(s, 0);
        break;
    case Q4_0: nibbles(s, 2, d), centred(half_at(s, 0), 8, 0, d); break;
    case Q5_0: nibbles(s, 6, d), fifth_bits(s, 2, d), centred(half_at(s, 0), 16, 0, d); break;
    case Q4_1:
    case Q5_1:
        nibbles(s, FORMATS[type].bytes - 16, d);
        if (type == Q5_1) fifth_bits(s, 4, d);
        d->scale[0] = half_at(s, 0), d->min[0] = -half_at(s, 2);
        break;
    case Q2_K: decode_q2_k(s, part, d); break;
    case Q3_K: decode_q3_k(s, part, d); break;
    case Q4_K: decode_q4_k(s, part, d); break;
    case Q5_K: decode_q5_k(s, part, d); break;
    case Q6_K: decode_q6_k(s, part, d); break;
    case IQ4_NL: nibbles(s, 2, d), through_table(IQ4_LEVELS, d), d->scale[0] = half_at(s, 0); break;
    case IQ4_XS: decode_iq4_xs(s, part, d); break;
    case MXFP4: decode_mxfp4(s, d); break;
    default: __builtin_unreachable();
    }
}

/* LANES neighbouring elements of a float type, from the `index`th on. */
INLINE floats load_as(enum type type, const uint8_t *data, size_t index) {
    if (type == F32) return load(data + 4 * index);
    return type == F16 ? load_halves(data + 2 * index) : (floats)(load_shorts(data + 2 * index) << 16);
}

/* One row of a matrix, as floats. */
static void read_row(const struct matrix *matrix, int row, float *out) {
    struct format format = FORMATS[matrix->type];
    const uint8_t *panel = matrix->data + row / PANEL * panel_bytes(matrix->type, matrix->columns);
    int lane = row % LANES, first = row % PANEL - lane;
    if (!is_quantized(matrix->type)) {
        for (int i = 0; i < matrix->columns; i++)
            out[i] = load_as(matrix->type, panel, (size_t)i * PANEL + first)[lane];
        return;
    }
    for (int column = 0; column < matrix->columns; column += 32) {
        struct source source = {panel + column / format.columns * format.bytes * PANEL, first};
        struct decoded d = {0};
        decode(matrix->type, source, column % format.columns / 32, &d);
        for (int i = 0; i < 32; i++) {
            int8_t code = d.codes[i / 4][lane] >> i % 4 * 8;
            int run = i >= format.run;
            out[column + i] = d.scale[run][lane] * code - d.min[run][lane];
        }
    }
}
