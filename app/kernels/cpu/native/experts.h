/* Mixture of experts. A routing row holds the chosen experts' numbers, then their weights. */

static void score_experts(enum activation scoring, const float *logits, float *scores, int count) {
    float max = -INFINITY, sum = 0;
    for (int e = 0; e < count; e++) max = logits[e] > max ? logits[e] : max;
    for (int e = 0; e < count; e += LANES) {
        floats x = load_some(logits + e, count - e);
        store(scores + e, scoring == SOFTMAX ? exponential(x - max) : activate(scoring, x));
    }
    if (scoring != SOFTMAX) return;
    for (int e = 0; e < count; e++) sum += scores[e];
    scale_row(scores, 1 / sum, NULL, scores, count);
}

ROW_KERNEL(route, 32 * op->logits.width) {
    int count = op->logits.width, used = op->out.width / 2;
    float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], sum = 1e-20f;
    float *chosen = row_of(op->out, row), *weights = chosen + used;
    score_experts(op->scoring, row_of(op->logits, row), scores, count);
    for (int e = 0; e < count; e++) ranks[e] = op->bias ? scores[e] + op->bias[e] : scores[e];
    for (int i = 0; i < used; i++) {
        int best = 0;
        if (op->table) best = imin(imax(op->table[(size_t)batch->tokens[row] * used + i], 0), count - 1);
        else for (int e = 1; e < count; e++) best = ranks[e] > ranks[best] ? e : best;
        ranks[best] = -INFINITY;
        chosen[i] = best;
        sum += weights[i] = scores[best];
    }
    for (int i = 0; i < used; i++) {
        if (op->normalize) weights[i] /= sum;
        weights[i] *= op->scales ? op->factor * op->scales[(int)chosen[i]] : op->factor;
    }
}

/* An assignment is one token routed to one expert. Assignments are sorted by expert, so that an
   expert's weights are read once for all its tokens. Experts are computed in groups of about
   GROUP assignments, which bounds the scratch memory of a long prefill step. */
enum { GROUP = 2048 };

struct experts_job {
    const struct experts *op;
    int used;
    int *assignments;     /* [token][used]: each one's index in the sorted order */
    const float **inputs; /* in the sorted order */
    int *starts;          /* [expert + 1]: each one's first assignment */
    struct value results;
    struct stream *streams; /* [expert], if `op->streaming` */

    /* The group in hand. */
    struct value hidden; /* per assignment: gate (activated in place), up */
    struct tile *in, *middle;
    struct product *gate_up, *down;
    struct rounded *rounded;
    int rows, tiles, products; /* the last counts those of `down` */
};

static void activate_task(const void *argument, int begin, int end) {
    const struct experts_job *job = argument;
    int width = job->op->stack.gate.rows;
    for (int assignment = begin; assignment < end; assignment++) {
        float *gate = row_of(job->hidden, assignment);
        gate_row(gate, gate + width, gate, width, job->op->activation, job->op->limit);
    }
}

static void combine_task(const void *argument, int begin, int end) {
    const struct experts_job *job = argument;
    for (int row = begin, width = job->op->out.width; row < end; row++) {
        float *out = NULL; /* a row whose experts are all on a GPU stays as it is */
        for (int i = 0; i < job->used; i++) {
            int expert = row_of(job->op->routing, row)[i];
            if (!job->op->results && !job->op->stack.addresses[expert]) continue;
            if (!out) out = memset(row_of(job->op->out, row), 0, width * sizeof(float));
            const float *result = row_of(job->results, job->assignments[row * job->used + i]);
            float weight = row_of(job->op->routing, row)[job->used + i];
            for (int at = 0; at < width; at++) out[at] += weight * result[at];
        }
    }
}

/* Fills in `assignments`, `inputs` and `starts`. */
static void sort_by_expert(struct experts_job *job, int tokens) {
    const struct experts *op = job->op;
    int *starts = memset(job->starts, 0, (op->stack.count + 1) * sizeof *starts);
    for (int row = 0; row < tokens; row++)
        for (int i = 0; i < job->used; i++) starts[(int)row_of(op->routing, row)[i]]++;
    for (int e = 1; e <= op->stack.count; e++) starts[e] += starts[e - 1];
    for (int row = tokens - 1; row >= 0; row--)
        for (int i = job->used - 1; i >= 0; i--) {
            int assignment = job->assignments[row * job->used + i] = --starts[(int)row_of(op->routing, row)[i]];
            job->inputs[assignment] = row_of(op->x, row);
        }
}

/* `which` is 0 for the gate matrix, 1 for up and 2 for down. */
INLINE struct product expert_product(const struct experts_job *job, int expert, int which,
                                     const struct tile *tile, struct value out) {
    const struct experts *op = job->op;
    struct matrix all[3] = {op->stack.gate, op->stack.up, op->stack.down};
    const float *bias = op->biases[which] ? op->biases[which] + (size_t)expert * all[which].rows : NULL;
    float scale = op->scales[which] ? op->scales[which][expert] : 1;
    struct product product = {all[which], tile, out, .bias = bias, .scale = scale, .factor = 1};
    if ((product.matrix.data = op->stack.addresses[expert]))
        for (int before = 0; before < which; before++) product.matrix.data += matrix_bytes(all[before]);
    else
        product.stream = &job->streams[expert], product.place = op->streaming->places[3 * expert + which];
    return product;
}

/* Adds an expert's tiles and products to the group. */
static void add_expert(struct experts_job *job, int e) {
    const struct experts *op = job->op;
    int width = op->stack.gate.rows, first = job->starts[e], end = job->starts[e + 1];
    for (int assignment = first; assignment < end; assignment += TILE) {
        struct tile *in = &job->in[job->tiles], *middle = &job->middle[job->tiles++];
        in->tokens = middle->tokens = imin(TILE, end - assignment);
        in->columns = op->x.width, middle->columns = width;
        for (int t = 0; t < in->tokens; t++) {
            in->rows[t] = job->inputs[assignment + t];
            middle->rows[t] = row_of(job->hidden, job->rows + t);
        }
        if (op->stack.addresses[e] || assignment == first) {
            int at = job->products++;
            job->gate_up[2 * at] = expert_product(job, e, 0, in, offset_by(job->hidden, job->rows, 0));
            job->gate_up[2 * at + 1] = expert_product(job, e, 1, in, offset_by(job->hidden, job->rows, width));
            job->down[at] = expert_product(job, e, 2, middle, offset_by(job->results, assignment, 0));
        }
        job->rows += in->tokens;
    }
}

static void run_group(struct team *team, struct experts_job *job) {
    if (!job->rows) return;
    multiply(team, job->in, job->tiles, job->rounded, job->gate_up, 2 * job->products);
    parallel_for(team, job->rows, row_grain(2 * job->op->stack.gate.rows), activate_task, job);
    multiply(team, job->middle, job->tiles, job->rounded, job->down, job->products);
    job->rows = job->tiles = job->products = 0;
}

INLINE int tokens_of(const struct experts_job *job, int expert) { return job->starts[expert + 1] - job->starts[expert]; }

static void run_experts(const struct context *context, const void *arguments) {
    const struct experts *op = arguments;
    const struct stack *stack = &op->stack;
    struct team *team = context->team;
    int used = op->routing.width / 2, assignments = context->rows * used, starts[MAX_EXPERTS + 1];
    struct experts_job job = {op, used, scratch(team, assignments * sizeof(int)),
                              scratch(team, assignments * sizeof(float *)), starts};
    sort_by_expert(&job, context->rows);
    job.results.stride = op->out.width + PANEL, job.hidden.stride = 2 * stack->gate.rows + PANEL;
    job.results.data = op->results ? op->results : scratch(team, assignments * job.results.stride * sizeof(float));
    if (op->streaming) job.streams = open_streams(team, op->streaming, stack, starts, TILE);

    int room = imin(assignments, GROUP);
    for (int e = 0; e < stack->count; e++) {
        if (stack->addresses[e] || op->streaming) room = imax(room, tokens_of(&job, e));
        if (stack->heat && !op->more_to_come) stack->heat[e] += tokens_of(&job, e);
    }
    int tiles = imin(room, stack->count) + room / TILE;
    job.hidden.data = scratch(team, room * job.hidden.stride * sizeof(float));
    job.rounded = rounded_scratch(team, room, imax(op->x.width, stack->gate.rows));
    job.in = scratch(team, 2 * tiles * sizeof *job.in), job.middle = job.in + tiles;
    job.gate_up = scratch(team, 3 * tiles * sizeof *job.gate_up), job.down = job.gate_up + 2 * tiles;
    /* Streamed experts go first: they are read in long pieces, and the cached ones balance the end. */
    for (int is_cached = !op->streaming; is_cached < 2; is_cached++)
        for (int e = 0; e < stack->count; e++) {
            if (!tokens_of(&job, e) || (stack->addresses[e] != NULL) != is_cached) continue;
            if (job.rows + tokens_of(&job, e) > room) run_group(team, &job);
            add_expert(&job, e);
        }
    run_group(team, &job);
    if (op->streaming && !close_streams(op->streaming, stack->count)) return;
    if (!op->more_to_come) parallel_for(team, context->rows, row_grain(used * op->out.width), combine_task, &job);
}
