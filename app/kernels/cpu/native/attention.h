/* Paged attention: shares the stretches of stretch.h among threads, and merges them in order. */

enum { BUNDLE = 48, FEW_QUERIES = 512 };

/* Queries of one span that share a key head. They are numbered token by token, then by head. */
struct bundle {
    int span, head, first, count;
    int start, stretches;     /* the history that they see */
    int end;                  /* the number of stretches up to and including its own */
    struct partial *partials; /* [stretch][count], if those were computed beforehand */
};

struct attention_job {
    const struct attention *op;
    const struct batch *batch;
    struct bundle *bundles;
    int group; /* query heads per key head */
};

/* Where a bundle's `index`th query lies in q and in the output. */
INLINE void locate(const struct attention_job *job, const struct bundle *b, int index, int *row, int *head) {
    *row = job->batch->starts[b->span] + (b->first + index) / job->group;
    *head = b->head * job->group + (b->first + index) % job->group;
}

static struct query query_of(const struct attention_job *job, const struct bundle *b, int index) {
    int row, head, window = job->op->history.window;
    locate(job, b, index, &row, &head);
    int position = job->batch->positions[row];
    const float *q = row_of(job->op->q, row) + head * job->op->size;
    int last = least(position + job->op->ahead, job->batch->positions[job->batch->starts[b->span + 1] - 1]);
    return (struct query){q, window ? most(0, position - window + 1) : 0, last};
}

static void attend_stretch(const struct attention_job *job, const struct bundle *b, int stretch,
                           const struct query *queries, struct partial *partials) {
    const int32_t *table = page_table(job->batch, &job->op->history, b->span);
    for (int q = 0; q < b->count; q += QUERIES)
        attend(job->op, table, b->head, b->start + stretch * STRETCH, queries + q,
               least(QUERIES, b->count - q), partials + q);
}

/* A unit is one stretch of one bundle. */
static void stretch_task(const void *argument, int begin, int end) {
    const struct attention_job *job = argument;
    struct query queries[BUNDLE];
    for (const struct bundle *b = job->bundles; begin < end; b++) {
        if (b->end <= begin) continue;
        for (int q = 0; q < b->count; q++) queries[q] = query_of(job, b, q);
        for (; begin < least(end, b->end); begin++) {
            int stretch = begin - (b->end - b->stretches);
            attend_stretch(job, b, stretch, queries, b->partials + stretch * b->count);
        }
    }
}

static void bundle_task(const void *argument, int begin, int end) {
    const struct attention_job *job = argument;
    const struct attention *op = job->op;
    struct query queries[BUNDLE];
    struct partial totals[BUNDLE], fresh[BUNDLE];
    _Alignas(64) float mixed[BUNDLE * MAX_HEAD_SIZE];
    for (const struct bundle *b = job->bundles + begin; b < job->bundles + end; b++) {
        for (int q = 0, row, head; q < b->count; q++) {
            locate(job, b, q, &row, &head);
            queries[q] = query_of(job, b, q);
            fresh[q].mixed = mixed + q * op->size;
            /* A sink is a key with a fixed score and no value. */
            totals[q] = op->sinks ? (struct partial){op->sinks[head], 1} : (struct partial){-INFINITY, 0};
            totals[q].mixed = memset(row_of(op->out, row) + head * op->size, 0, op->size * sizeof(float));
        }
        for (int stretch = 0; stretch < b->stretches; stretch++) {
            if (!b->partials) attend_stretch(job, b, stretch, queries, fresh);
            const struct partial *parts = b->partials ? b->partials + stretch * b->count : fresh;
            for (int q = 0; q < b->count; q++) merge(&totals[q], &parts[q], op->size);
        }
        for (int q = 0; q < b->count; q++)
            scale_row(totals[q].mixed, 1 / totals[q].sum, NULL, totals[q].mixed, op->size);
    }
}

/* Returns how many bundles the batch has. */
static int make_bundles(struct attention_job *job, int key_heads) {
    const struct batch *batch = job->batch;
    int count = 0, stretches = 0;
    for (int span = 0; span < batch->span_count; span++) {
        int queries = (batch->starts[span + 1] - batch->starts[span]) * job->group;
        for (int head = 0; head < key_heads; head++)
            for (int first = 0; first < queries; first += BUNDLE) {
                struct bundle *b = &job->bundles[count++];
                *b = (struct bundle){span, head, first, least(BUNDLE, queries - first)};
                b->start = query_of(job, b, 0).first / STRETCH * STRETCH;
                b->stretches = (query_of(job, b, b->count - 1).last - b->start) / STRETCH + 1;
                b->end = stretches += b->stretches;
            }
    }
    return count;
}

static void run_attention(const struct context *context, const void *arguments) {
    const struct attention *op = arguments;
    struct team *team = context->team;
    int key_heads = op->history.width / (2 * op->size), heads = op->q.width / op->size;
    int queries = context->rows * heads, at_most = queries / BUNDLE + context->batch->span_count * key_heads;
    struct attention_job job = {
        op, context->batch, borrow(team, at_most * sizeof(struct bundle)), heads / key_heads};
    int count = make_bundles(&job, key_heads), stretches = job.bundles[count - 1].end;

    /* Decoding has too few bundles to keep the threads level, so they share the stretches. */
    bool by_stretch = team_size(team) > 1 && count < 8 * team_size(team) && stretches > count
                   && queries <= FEW_QUERIES;
    if (by_stretch) {
        for (struct bundle *b = job.bundles; b < job.bundles + count; b++) {
            size_t parts = b->stretches * b->count;
            float *mixed = borrow(team, parts * op->size * sizeof(float));
            b->partials = borrow(team, parts * sizeof(struct partial));
            for (size_t i = 0; i < parts; i++) b->partials[i].mixed = mixed + i * op->size;
        }
        spread(team, stretches, 1, stretch_task, &job);
    }
    spread(team, count, 1, bundle_task, &job);
}
