/* Attention of a few queries over one split: SPLIT positions of one head's KV cache.

   Splits are cut at fixed positions. A lane holds one key while scoring and one column while
   mixing, and a masked key has a weight of exactly 0. So a query's result does not depend on the
   other queries in the batch. */

enum {
    SPLIT = 256,
    SPLIT_PAGES = SPLIT / PAGE_ROWS,
    PAGE_VECTORS = PAGE_ROWS / LANES,
    ACCUMULATORS = 12, /* vectors of sums that fit in registers */
    QUERIES = ACCUMULATORS / PAGE_VECTORS,
};

struct query {
    const float *q;
    int first, last; /* the positions that it sees */
};

/* One head's share of each page of a split, and the keys in use, counted from its start. */
struct split {
    const uint8_t *pages[SPLIT_PAGES + 3];
    int start, first, last, size;
};

INLINE int element_bytes(enum type type) { return type == Q8_0 ? 1 : FORMATS[type].bytes; }

/* Loads LANES elements of the KV cache. For Q8_0, the caller applies the scale. */
INLINE floats load_cached(enum type type, const uint8_t *data, size_t index) {
    if (type != Q8_0) return load_as(type, data, index);
    return to_floats((ints)(load_bytes(data + index) << 24) >> 24);
}

INLINE void score(enum type type, const struct split *s, const struct query *queries, int count,
                  float (*scores)[SPLIT + 3 * PAGE_ROWS]) {
    const int vectors = imin(4, QUERIES / count) * PAGE_VECTORS;
    for (int page = s->first / PAGE_ROWS; page * PAGE_ROWS <= s->last; page += vectors / PAGE_VECTORS) {
        floats acc[ACCUMULATORS] = {{0}};
        for (int i = 0; i < s->size; i++)
            UNROLL for (int v = 0; v < vectors; v++) {
                const uint8_t *keys = s->pages[page + v / PAGE_VECTORS];
                /* The page's values follow its keys, and are read next. */
                if (count <= 3 && v % PAGE_VECTORS == 0)
                    __builtin_prefetch(keys + (s->size + i) * PAGE_ROWS * element_bytes(type), 0, 2);
                int line = v % PAGE_VECTORS * LANES;
                floats k = load_cached(type, keys, i * PAGE_ROWS + line);
                if (type == Q8_0) k *= load(scales_of(keys, s->size, false) + (i >> 5) * PAGE_ROWS + line);
                UNROLL for (int q = 0; q < count; q++)
                    acc[q * vectors + v] = fused(k, repeat(queries[q].q[i]), acc[q * vectors + v]);
            }
        UNROLL for (int q = 0; q < count; q++)
            UNROLL for (int v = 0; v < vectors; v++)
                store(&scores[q][page * PAGE_ROWS + v * LANES], acc[q * vectors + v]);
    }
}

/* Replaces one query's scores with unnormalized softmax weights. */
static void softmax(const struct split *s, struct query query, float factor, float *scores,
                    struct partial *partial) {
    int begin = s->first / LANES * LANES, first = query.first - s->start, last = query.last - s->start;
    floats max = repeat(-INFINITY), sum = {0};
    for (int at = begin; at <= s->last; at += LANES) {
        floats x = load(scores + at) * factor;
        if (at < first || at + LANES - 1 > last) {
            ints key = lane_numbers() + at;
            x = choose((key >= first) & (key <= last), x, repeat(-INFINITY));
        }
        max = greater(max, x);
        store(scores + at, x);
    }
    partial->max = max_of(max);
    float base = partial->max == -INFINITY ? 0 : partial->max;
    for (int at = begin; at <= s->last; at += LANES) {
        floats weight = exponential(load(scores + at) - base);
        sum += weight;
        store(scores + at, weight);
    }
    partial->sum = sum_of(sum);
}

INLINE void mix(enum type type, const struct split *s, float (*weights)[SPLIT + 3 * PAGE_ROWS],
                int count, int column, int vectors, struct partial *partials) {
    floats acc[ACCUMULATORS] = {{0}};
    for (int key = s->first; key <= s->last;) {
        int end = imin(s->last, key | (PAGE_ROWS - 1));
        size_t at = (PAGE_ROWS + key % PAGE_ROWS) * s->size + column;
        const uint8_t *head = s->pages[key / PAGE_ROWS], *values = head + at * element_bytes(type);
        const float *scales = scales_of(head, s->size, true) + column / 32 * PAGE_ROWS + key % PAGE_ROWS;
        for (; key <= end; key++, scales++, values += s->size * element_bytes(type))
            UNROLL for (int v = 0; v < vectors; v++) {
                floats value = load_cached(type, values, v * LANES);
                if (type == Q8_0) value *= scales[v * LANES / 32 * PAGE_ROWS];
                UNROLL for (int q = 0; q < count; q++)
                    acc[q * vectors + v] = fused(value, repeat(weights[q][key]), acc[q * vectors + v]);
            }
    }
    UNROLL for (int q = 0; q < count; q++)
        UNROLL for (int v = 0; v < vectors; v++)
            store(partials[q].mixed + column + v * LANES, acc[q * vectors + v]);
}

INLINE void attend_as(enum type type, const struct split *s, const struct query *queries,
                      int count, float factor, struct partial *partials) {
    float scores[QUERIES][SPLIT + 3 * PAGE_ROWS];
    score(type, s, queries, count, scores);
    for (int q = 0; q < count; q++) softmax(s, queries[q], factor, scores[q], &partials[q]);
    const int wide = count == 1 ? 8 : count <= 3 ? 4 : 2;
    int column = 0;
    for (; column + wide * LANES <= s->size; column += wide * LANES)
        mix(type, s, scores, count, column, wide, partials);
    for (; column < s->size; column += LANES) mix(type, s, scores, count, column, 1, partials);
}

/* `count` is at most QUERIES, and the queries come in order of position. */
static void attend(const struct attention *op, const int32_t *table, int head, int start,
                   const struct query *queries, int count, struct partial *partials) {
    struct split s = {.start = start, .size = op->size};
    s.first = imax(queries[0].first - start, 0);
    s.last = imin(queries[count - 1].last - start, SPLIT - 1);
    if (s.first > s.last) {
        for (int q = 0; q < count; q++) partials[q].sum = 0;
        return;
    }
    /* Scoring reads up to four pages at a time. Past the end, it reads the last one again. */
    const uint8_t *data = op->history.data + head * head_bytes(&op->history, op->size);
    for (int page = s.first / PAGE_ROWS, last = s.last / PAGE_ROWS; page <= last + 3; page++)
        s.pages[page] = data + table[start / PAGE_ROWS + imin(page, last)] * op->history.page_bytes;
    UNROLL for (int n = 1; n <= QUERIES; n++) {
        if (count != n) continue;
        if (op->history.type == F16) attend_as(F16, &s, queries, n, op->factor, partials);
        else if (op->history.type == Q8_0) attend_as(Q8_0, &s, queries, n, op->factor, partials);
        else attend_as(F32, &s, queries, n, op->factor, partials);
    }
}
