/* What all kernels that read or write a paged history share. */

INLINE const int32_t *page_table(const struct batch *batch, const struct rows *rows, int span) {
    return batch->tables + (size_t)(rows->pool * batch->span_count + span) * batch->table_width;
}

/* The `index`th row of a token's sequence, in a history whose pages hold plain rows. */
INLINE uint8_t *history_row(const struct batch *batch, const struct rows *rows, int token, int index) {
    size_t page = page_table(batch, rows, batch->spans[token])[index / PAGE_ROWS];
    return rows->data + (page * PAGE_ROWS + index % PAGE_ROWS) * (rows->page_bytes / PAGE_ROWS);
}

INLINE floats within_half(floats x) { return lesser(greater(x, repeat(-65504)), repeat(65504)); }

/* Softmax in parts: `mixed` is weighed by exp(score - max), and `sum` adds those weights. */
struct partial {
    float max, sum;
    float *mixed;
};

static void merge(struct partial *total, const struct partial *part, int size) {
    if (part->sum == 0) return;
    float max = fmaxf(total->max, part->max);
    float old = expf(total->max - max), new = expf(part->max - max);
    for (int i = 0; i < size; i++) total->mixed[i] = total->mixed[i] * old + part->mixed[i] * new;
    total->max = max, total->sum = total->sum * old + part->sum * new;
}
