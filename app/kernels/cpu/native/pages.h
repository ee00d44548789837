/* Helpers for the kernels that read or write a paged KV cache. */

INLINE const int32_t *block_table(const struct batch *batch, const struct paged_kv *rows, int chunk) {
    return batch->tables + (size_t)(rows->pool * batch->chunk_count + chunk) * batch->table_width;
}

/* The `index`th row of a token's sequence, in a KV cache whose pages hold plain rows. */
INLINE uint8_t *kv_row(const struct batch *batch, const struct paged_kv *rows, int token, int index) {
    size_t page = block_table(batch, rows, batch->chunks[token])[index / PAGE_ROWS];
    return rows->data + (page * PAGE_ROWS + index % PAGE_ROWS) * (rows->page_bytes / PAGE_ROWS);
}

INLINE floats clamp_to_fp16(floats x) { return lesser(greater(x, repeat(-65504)), repeat(65504)); }

/* A partial softmax: `mixed` is weighted by exp(score - max), and `sum` adds those weights. */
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
