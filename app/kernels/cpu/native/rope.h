/* Rotary position embeddings, and writing keys and values to the KV cache.
   A page holds, for each head, its keys as [size][PAGE_ROWS], then its values as [PAGE_ROWS][size].
   In Q8_0 a scale for each run of 32 follows: for the keys, then the values, as
   [run][PAGE_ROWS]. */

ROW_KERNEL(angles, 32 * op->out.width) {
    int pairs = op->out.width / 2;
    float *out = row_of(op->out, row);
    for (int i = 0; i < pairs; i++) {
        float frequency = op->divisors ? op->frequencies[i] / op->divisors[i] : op->frequencies[i];
        float angle = (batch->positions[row] + op->shift) * frequency;
        out[i] = cosf(angle) * op->magnitude, out[pairs + i] = sinf(angle) * op->magnitude;
    }
}

INLINE void rotate_pairs(float *restrict a, float *restrict b, int step, const float *angles, int pairs) {
    for (int i = 0; i < pairs; i++) {
        float x = a[i * step], y = b[i * step], cos = angles[i], sin = angles[pairs + i];
        a[i * step] = x * cos - y * sin, b[i * step] = y * cos + x * sin;
    }
}

/* Rotates the head at x, after an RMS norm if there is a weight for one. */
static void rope_head(const struct rope *op, int row, const float *x, float *out) {
    if (op->norm) norm_row(x, op->norm, op->eps, out, op->size);
    else memcpy(out, x, op->size * sizeof(float));
    int pairs = op->angles.width / 2;
    out += op->offset;
    if (op->adjacent) rotate_pairs(out, out + 1, 2, row_of(op->angles, row), pairs);
    else rotate_pairs(out, out + pairs, 1, row_of(op->angles, row), pairs);
}

ROW_KERNEL(rope, 2 * op->out.width) {
    for (int at = 0; at < op->out.width; at += op->size)
        rope_head(op, row, row_of(op->x, row) + at, row_of(op->out, row) + at);
}

INLINE size_t head_bytes(const struct paged_kv *rows, int size) {
    return rows->page_bytes / (rows->width / (2 * size));
}

INLINE float *scales_of(const uint8_t *head, int size, bool of_values) {
    return (float *)(head + 2 * PAGE_ROWS * size) + of_values * ceil_div(size, 32) * PAGE_ROWS;
}

/* Writes one head's key or value in the cache's type. x must have room for a whole last run. */
INLINE void write_kv_row(enum type type, float *x, int size, uint8_t *head, int line, bool is_value) {
    int first = is_value ? (PAGE_ROWS + line) * size : line, step = is_value ? 1 : PAGE_ROWS;
    if (type == F32) {
        for (int i = 0; i < size; i++) ((float *)head)[first + i * step] = x[i];
    } else if (type == F16) {
        uint16_t halves[MAX_HEAD_SIZE];
        for (int i = 0; i < size; i += LANES)
            store_halves(halves + i, clamp_to_fp16(load(x + i)));
        for (int i = 0; i < size; i++) ((uint16_t *)head)[first + i * step] = halves[i];
    } else {
        memset(x + size, 0, -size % 32u * sizeof *x);
        for (int at = 0; at < size; at += 32) {
            struct rounded run;
            round_32(x + at, &run);
            scales_of(head, size, is_value)[at / 32 * PAGE_ROWS + line] = run.scale;
            for (int i = 0; i < imin(32, size - at); i++) head[first + (at + i) * step] = run.codes[i];
        }
    }
}

ROW_KERNEL(store, 8 * op->k.width) {
    struct rope rope = {.angles = op->angles, .norm = op->norm, .size = op->size,
                        .offset = op->offset, .adjacent = op->adjacent, .eps = op->eps};
    int position = batch->positions[row], line = position % PAGE_ROWS, size = op->size;
    int page = block_table(batch, &op->rows, batch->chunks[row])[position / PAGE_ROWS];
    uint8_t *head = op->rows.data + page * op->rows.page_bytes;
    for (int at = 0; at < op->k.width; at += size, head += head_bytes(&op->rows, size)) {
        float x[MAX_HEAD_SIZE];
        rope_head(&rope, row, row_of(op->k, row) + at, x);
        write_kv_row(op->rows.type, x, size, head, line, false);
        memcpy(x, row_of(op->v, row) + at, size * sizeof *x);
        write_kv_row(op->rows.type, x, size, head, line, true);
    }
}
