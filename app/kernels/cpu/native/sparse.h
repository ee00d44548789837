/* DeepSeek-V4's indexer and sparse attention. All heads of a token share their keys, so a lane holds
   a head while scoring, and a column while mixing. A token's keys are cut into chunks that depend on
   its position alone, and no sum crosses lanes, so neither the batch nor the vector width changes a bit. */

enum {
    CHUNK = 64,                       /* keys at a time */
    HEADS = 2 * LANES,                /* heads at a time */
    STRIP = LANES == 16 ? 8 : 4,      /* rows of a product whose sums fit in registers */
    KEY_STRIDE = MAX_HEAD_SIZE + 16,  /* keeps one column of many keys out of one cache set */
};

/* out[i][j] = the sum over k of a[i * a_row + k * a_step] * b[k][j], for `rows` rounded up to whole
   strips, and for HEADS columns j. */
INLINE void float_product(const float *a, int a_row, int a_step, const float *b, int b_stride, int depth,
                          int rows, float *out, int out_stride) {
    for (int first = 0; first < rows; first += STRIP) {
        floats held[STRIP][2] = {{{0}}};
        for (int k = 0; k < depth; k++)
            UNROLL for (int i = 0; i < STRIP; i++)
                UNROLL for (int v = 0; v < 2; v++)
                    held[i][v] = fused(load(b + k * b_stride + v * LANES), repeat(a[(first + i) * a_row + k * a_step]), held[i][v]);
        UNROLL for (int i = 0; i < STRIP; i++)
            UNROLL for (int v = 0; v < 2; v++) store(out + (first + i) * out_stride + v * LANES, held[i][v]);
    }
}

/* Writes `count` heads as [column][HEADS]. The heads beyond are zero. */
static void transpose_heads(const float *q, int count, int size, float *out) {
    if (count < HEADS) memset(out, 0, size * HEADS * sizeof *out);
    for (int first = 0; first < size; first += 16)
        for (int head = 0; head < count; head++)
            for (int i = first; i < least(first + 16, size); i++) out[i * HEADS + head] = q[head * size + i];
}

/* Reads a row of a history as floats, followed by zeros up to a multiple of HEADS. */
static void read_key(const struct batch *batch, const struct rows *rows, int token, int index, float *out) {
    const uint8_t *row = history_row(batch, rows, token, index);
    int size = rows->width, i = 0;
    if (rows->type == F32) {
        memcpy(out, row, size * sizeof *out);
    } else {
        for (; i + LANES <= size; i += LANES) store(out + i, load_halves(row + 2 * i));
        uint16_t rest[LANES] = {0};
        if (i < size) store(out + i, load_halves(memcpy(rest, row + 2 * i, 2 * (size - i))));
    }
    for (i = size; i % HEADS; i++) out[i] = 0;
}

/* scores[key][HEADS], for transposed heads. Keys beyond `count` are zeroed up to a whole strip. */
static void score_keys(float (*keys)[KEY_STRIDE], int count, int size, const float *heads, float (*scores)[HEADS]) {
    for (int key = count; key % STRIP; key++) memset(keys[key], 0, size * sizeof(float));
    float_product(*keys, KEY_STRIDE, 1, heads, HEADS, size, count, *scores, HEADS);
}

INLINE int complete_rows(const struct batch *batch, const struct rows *rows, int token) {
    return (batch->positions[token] + 1) / rows->stride;
}

/* The indexer scores every complete row for some tokens, then keeps each token's best. */
struct select_job {
    const struct select *op;
    const struct batch *batch;
    int first, chunks; /* the first token; the most chunks that any token has */
    uint32_t *ranks;   /* [token][chunks * CHUNK]: scores, as numbers that sort as they do */
};

INLINE uint32_t rank_of(float score) {
    uint32_t bits;
    memcpy(&bits, &score, 4);
    return score < 0 ? ~bits : bits | 0x80000000;
}

/* A unit is one chunk of one token. */
static void index_task(const void *argument, int begin, int end) {
    const struct select_job *job = argument;
    const struct select *op = job->op;
    int size = op->history.width, heads = op->weights.width;
    _Alignas(64) float keys[CHUNK][KEY_STRIDE], scores[CHUNK][HEADS], queries[ceil_div(heads, HEADS)][size * HEADS];
    for (int unit = begin; unit < end; unit++) {
        int token = job->first + unit / job->chunks, start = unit % job->chunks * CHUNK;
        int rows = complete_rows(job->batch, &op->history, token), count = least(CHUNK, rows - start);
        if (rows <= op->out.width || count <= 0) continue;
        for (int key = 0; key < count; key++) read_key(job->batch, &op->history, token, start + key, keys[key]);
        float sums[CHUNK][8] = {{0}}; /* eight, whatever the vector width */
        for (int head = 0; head < heads; head += HEADS) {
            int some = least(HEADS, heads - head);
            if (unit == begin || !start) transpose_heads(row_of(op->q, token) + head * size, some, size, queries[head / HEADS]);
            score_keys(keys, count, size, queries[head / HEADS], scores);
            float weights[HEADS] = {0};
            memcpy(weights, row_of(op->weights, token) + head, some * sizeof(float));
            for (int key = 0; key < count; key++) {
                UNROLL for (int at = 0; at < HEADS; at += LANES)
                    store(scores[key] + at, greater(load(scores[key] + at), repeat(0)) * load(weights + at));
                UNROLL for (int at = 0; at < HEADS; at += 8)
                    for (int i = 0; i < 8; i++) sums[key][i] += scores[key][at + i];
            }
        }
        for (int key = 0; key < count; key++) {
            float score = 0;
            UNROLL for (int i = 0; i < 8; i++) score += sums[key][i];
            job->ranks[(size_t)unit * CHUNK + key] = rank_of(score);
        }
    }
}

INLINE int count_from(const uint32_t *ranks, int rows, uint32_t lowest) {
    int count = 0;
    for (int i = 0; i < rows; i++) count += ranks[i] >= lowest;
    return count;
}

/* A unit is one token. The lowest rank that is kept is found bit by bit; of equals, the earliest win. */
static void choose_task(const void *argument, int begin, int end) {
    const struct select_job *job = argument;
    for (int unit = begin, wanted = job->op->out.width; unit < end; unit++) {
        int rows = complete_rows(job->batch, &job->op->history, job->first + unit), kept = 0;
        float *out = row_of(job->op->out, job->first + unit);
        if (rows <= wanted) {
            for (int i = 0; i < wanted; i++) out[i] = i < rows ? i : -1;
            continue;
        }
        const uint32_t *ranks = job->ranks + (size_t)unit * job->chunks * CHUNK;
        uint32_t lowest = 0;
        for (uint32_t bit = 1u << 31; bit; bit >>= 1)
            if (count_from(ranks, rows, lowest | bit) >= wanted) lowest |= bit;
        int ties = wanted - (lowest == UINT32_MAX ? 0 : count_from(ranks, rows, lowest + 1));
        for (int i = 0; i < rows; i++)
            if (ranks[i] > lowest || (ranks[i] == lowest && ties-- > 0)) out[kept++] = i;
    }
}

static void run_select(const struct context *context, const void *arguments) {
    enum { MOST_CHUNKS = 1 << 14 }; /* scored before any is chosen from: 4 MiB */
    struct select_job job = {arguments, context->batch, .chunks = 1};
    for (int token = 0; token < context->rows; token++)
        job.chunks = most(job.chunks, ceil_div(complete_rows(job.batch, &job.op->history, token), CHUNK));
    int at_once = least(context->rows, ceil_div(MOST_CHUNKS, job.chunks));
    job.ranks = borrow(context->team, (size_t)at_once * job.chunks * CHUNK * sizeof *job.ranks);
    for (; job.first < context->rows; job.first += at_once) {
        int tokens = least(at_once, context->rows - job.first);
        spread(context->team, tokens * job.chunks, 2, index_task, &job);
        spread(context->team, tokens, 1, choose_task, &job);
    }
}

/* What some heads of a token make of one chunk of its keys. */
struct chunk_result {
    _Alignas(64) float max[HEADS], sum[HEADS], mixed[HEADS][KEY_STRIDE];
};

struct sparse_job {
    const struct sparse_attention *op;
    const struct batch *batch;
    int groups, chunks;           /* of HEADS heads; the most chunks that any token has */
    struct chunk_result *results; /* [token][group][chunk], if those were computed beforehand */
};

/* A token's keys are its window, then its distant rows. */
INLINE int recent_keys(const struct sparse_job *job, int token) {
    return least(job->batch->positions[token] + 1, job->op->recent.window);
}

static int all_keys(const struct sparse_job *job, int token) {
    const struct sparse_attention *op = job->op;
    int distant = op->distant.data ? complete_rows(job->batch, &op->distant, token) : 0;
    return recent_keys(job, token) + (op->chosen.data ? least(distant, op->chosen.width) : distant);
}

static void transpose_group(const struct sparse_job *job, int token, int group, float *heads) {
    int size = job->op->recent.width, count = least(HEADS, job->op->q.width / size - group * HEADS);
    transpose_heads(row_of(job->op->q, token) + group * HEADS * size, count, size, heads);
}

static void attend_chunk(const struct sparse_job *job, int token, int chunk, const float *heads, struct chunk_result *out) {
    const struct sparse_attention *op = job->op;
    _Alignas(64) float keys[CHUNK][KEY_STRIDE], weights[CHUNK][HEADS];
    int size = op->recent.width, recent = recent_keys(job, token), count = least(CHUNK, all_keys(job, token) - chunk * CHUNK);
    for (int key = 0, at = chunk * CHUNK - recent; key < count; key++, at++) {
        if (at < 0) read_key(job->batch, &op->recent, token, job->batch->positions[token] + 1 + at, keys[key]);
        else read_key(job->batch, &op->distant, token, op->chosen.data ? row_of(op->chosen, token)[at] : at, keys[key]);
    }
    score_keys(keys, count, size, heads, weights);
    float factor = 1 / sqrtf(size);
    for (int at = 0; at < HEADS; at += LANES) {
        floats max = repeat(-INFINITY), sum = {0};
        for (int key = 0; key < count; key++) max = greater(max, load(weights[key] + at) * factor);
        for (int key = 0; key < count; key++) {
            floats weight = exponential(load(weights[key] + at) * factor - max);
            store(weights[key] + at, weight), sum += weight;
        }
        store(out->max + at, max), store(out->sum + at, sum);
    }
    for (int column = 0; column < size; column += HEADS) /* the keys are the values too */
        float_product(*weights, 1, HEADS, *keys + column, KEY_STRIDE, count, HEADS, *out->mixed + column, KEY_STRIDE);
}

/* A unit is one chunk for one group of one token. */
static void chunk_task(const void *argument, int begin, int end) {
    const struct sparse_job *job = argument;
    _Alignas(64) float heads[MAX_HEAD_SIZE * HEADS];
    for (int unit = begin; unit < end; unit++) {
        int chunk = unit % job->chunks, group = unit / job->chunks % job->groups, token = unit / job->chunks / job->groups;
        if (unit == begin || !chunk) transpose_group(job, token, group, heads);
        if (chunk * CHUNK < all_keys(job, token)) attend_chunk(job, token, chunk, heads, job->results + unit);
    }
}

/* A unit is one group of one token. Its chunks are merged in order. */
static void group_task(const void *argument, int begin, int end) {
    const struct sparse_job *job = argument;
    const struct sparse_attention *op = job->op;
    _Alignas(64) float heads[MAX_HEAD_SIZE * HEADS];
    struct chunk_result fresh;
    struct partial totals[HEADS];
    for (int unit = begin, size = op->recent.width; unit < end; unit++) {
        int token = unit / job->groups, group = unit % job->groups, count = least(HEADS, op->q.width / size - group * HEADS);
        for (int h = 0, head = group * HEADS; h < count; h++, head++) /* a sink is a key with no value */
            totals[h] = (struct partial){op->sinks[head], 1, memset(row_of(op->out, token) + head * size, 0, size * sizeof(float))};
        if (!job->results) transpose_group(job, token, group, heads);
        for (int chunk = 0; chunk * CHUNK < all_keys(job, token); chunk++) {
            struct chunk_result *part = job->results ? job->results + unit * job->chunks + chunk : &fresh;
            if (!job->results) attend_chunk(job, token, chunk, heads, part);
            for (int h = 0; h < count; h++) merge(&totals[h], &(struct partial){part->max[h], part->sum[h], part->mixed[h]}, size);
        }
        for (int h = 0; h < count; h++) scale_row(totals[h].mixed, 1 / totals[h].sum, NULL, totals[h].mixed, size);
    }
}

static void run_sparse_attention(const struct context *context, const void *arguments) {
    enum { MOST_RESULTS = 512 };
    const struct sparse_attention *op = arguments;
    struct sparse_job job = {op, context->batch, ceil_div(op->q.width / op->recent.width, HEADS)};
    int units = context->rows * job.groups;
    for (int token = 0; token < context->rows; token++) job.chunks = most(job.chunks, ceil_div(all_keys(&job, token), CHUNK));
    /* Decoding has too few groups to keep many threads busy, so they share the chunks. */
    if (units < team_size(context->team) && units * job.chunks <= MOST_RESULTS) {
        job.results = borrow(context->team, units * job.chunks * sizeof *job.results);
        spread(context->team, units * job.chunks, 1, chunk_task, &job);
    }
    spread(context->team, units, 1, group_task, &job);
}
