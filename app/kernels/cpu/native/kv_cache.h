/* Reads and writes a head's keys or values in any cache type. core/kv_layout.py describes the pages. */

enum { NIBBLE_RUN = 16 }; /* columns that share a scale, below 8 bits */

#define KV_BITS(X) X(32) X(16) X(8) X(5) X(4)

/* Multiplies a head by an orthogonal Hadamard matrix, which is its own inverse. It works in blocks
   of the largest power of two that divides the size, which is a multiple of LANES. */
static void hadamard(const float *x, float *out, int size) {
    int block = size & -size;
    for (int at = 0; at < size; at += LANES) {
        floats y = load(x + at);
        UNROLL for (int bit = 1; bit < LANES; bit *= 2) y = choose((lane_numbers() & bit) != 0, -y, y) + SWAP(y, bit);
        store(out + at, y);
    }
    for (int half = LANES; half < block; half *= 2)
        for (int pair = 0; pair < size; pair += 2 * half)
            for (int at = pair; at < pair + half; at += LANES) {
                floats a = load(out + at), b = load(out + at + half);
                store(out + at, a + b), store(out + at + half, a - b);
            }
    scale_row(out, 1 / sqrtf(block), NULL, out, size);
}

/* Where an element of a row lies, in a plane that has `count` of them for each row. */
INLINE int plane_index(int line, int index, int count, bool is_key) {
    return is_key ? index * PAGE_ROWS + line : line * count + index;
}

/* The byte that holds a column's nibble, and the plane of the lowest bits of 5-bit codes. */
INLINE int nibble_byte(int column) { return (column >> 5 << 4) + (column & 15); }
INLINE int lowest_bits(struct head_part part) { return part.codes + PAGE_ROWS * part.columns / 2; }

/* Gives a run's extreme the lowest code, and returns the scale that fits the codes best. */
static uint16_t round_run(const float *x, int bits, int8_t *codes) {
    enum { VECTORS = NIBBLE_RUN / LANES };
    floats most = load(x), least = most, products = {0}, squares = {0};
    UNROLL for (int v = 1; v < VECTORS; v++)
        most = greater(most, load(x + v * LANES)), least = lesser(least, load(x + v * LANES));
    float top = max_of(most), bottom = max_of(-least), extreme = top >= bottom ? top : -bottom;
    float half = 1 << (bits - 1), inverse = fabsf(extreme) > 1e-30f ? -half / extreme : 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        floats own = load(x + v * LANES), code = lesser(own * inverse + ROUNDER - ROUNDER, repeat(half - 1));
        products += own * code, squares += code * code;
        for (int i = 0; i < LANES; i++) codes[v * LANES + i] = code[i];
    }
    uint16_t scales[LANES];
    floats scale = repeat(sum_of(products) / fmaxf(sum_of(squares), 1)), limit = repeat(65504 / half);
    store_halves(scales, lesser(limit, greater(-limit, scale)));
    return scales[0];
}

static void write_nibbles(struct head_part part, float *x, int size, uint8_t *head, int line, bool is_key) {
    int8_t codes[MAX_HEAD_SIZE];
    hadamard(x, x, size);
    memset(x + size, 0, (part.columns - size) * sizeof *x);
    for (int at = 0; at < part.columns; at += NIBBLE_RUN)
        ((uint16_t *)(head + part.scales))[at / NIBBLE_RUN * PAGE_ROWS + line] = round_run(x + at, part.bits, codes + at);
    for (int at = 0; part.bits == 5 && at < part.columns; at += 8) {
        uint8_t bits = 0;
        for (int i = 0; i < 8; i++) bits |= (codes[at + i] & 1) << i, codes[at + i] >>= 1;
        head[lowest_bits(part) + plane_index(line, at / 8, part.columns / 8, is_key)] = bits;
    }
    for (int at = 0; at < part.columns; at += 32)
        for (int i = at; i < at + 16; i++)
            head[part.codes + plane_index(line, nibble_byte(i), part.columns / 2, is_key)]
                = (codes[i] & 15) | (codes[i + 16] & 15) << 4;
}

/* Writes one head's key or value. It may overwrite x, which must have room for a whole last run. */
INLINE void write_kv_row(struct head_part part, float *x, int size, uint8_t *head, int line, bool is_key) {
    uint8_t *codes = head + part.codes;
    if (part.bits == 32) {
        for (int i = 0; i < size; i++) ((float *)codes)[plane_index(line, i, size, is_key)] = x[i];
    } else if (part.bits == 16) {
        uint16_t halves[MAX_HEAD_SIZE];
        for (int i = 0; i < size; i += LANES) store_halves(halves + i, clamp_to_fp16(load(x + i)));
        for (int i = 0; i < size; i++) ((uint16_t *)codes)[plane_index(line, i, size, is_key)] = halves[i];
    } else if (part.bits == 8) {
        memset(x + size, 0, -size % 32u * sizeof *x);
        for (int at = 0; at < size; at += 32) {
            struct rounded run;
            round_32(x + at, &run);
            ((float *)(head + part.scales))[at / 32 * PAGE_ROWS + line] = run.scale;
            for (int i = 0; i < imin(32, size - at); i++) codes[plane_index(line, at + i, size, is_key)] = run.codes[i];
        }
    } else {
        write_nibbles(part, x, size, head, line, is_key);
    }
}

/* The columns that share a scale. Floats have none, but are read in runs all the same. */
INLINE int run_of(int bits) { return bits < 8 ? NIBBLE_RUN : 32; }

/* Loads the scales of one run, for LANES rows from `line` on. */
INLINE floats load_scales(int bits, struct head_part part, const uint8_t *head, int column, int line) {
    int index = (unsigned)column / run_of(bits) * PAGE_ROWS + line;
    return load_as(bits == 8 ? F32 : F16, head + part.scales, index);
}

/* Loads LANES codes: one column of keys from `line` on, or one value from `column` on. */
INLINE floats load_codes(int bits, struct head_part part, const uint8_t *head, int line, int column,
                         bool is_high, bool is_key) {
    const uint8_t *codes = head + part.codes;
    if (bits > 8) return load_as(bits == 32 ? F32 : F16, codes, plane_index(line, column, part.columns, is_key));
    if (bits == 8)
        return to_floats((ints)(load_bytes(codes + plane_index(line, column, part.columns, is_key)) << 24) >> 24);
    words bytes = load_bytes(codes + plane_index(line, nibble_byte(column), part.columns >> 1, is_key));
    ints code = (ints)(bytes << (is_high ? 24 : 28)) >> 28;
    if (bits == 4) return to_floats(code);
    const uint8_t *plane = head + lowest_bits(part);
    words lowest = is_key ? load_bytes(plane + plane_index(line, column >> 3, 0, true)) >> (column & 7)
                          : repeat_word(plane + plane_index(line, column >> 5 << 2, part.columns >> 3, false))
                                >> (words)(lane_numbers() + (column & 31));
    return to_floats(code + code + (ints)(lowest & 1));
}
