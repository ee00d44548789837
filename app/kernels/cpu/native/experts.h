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
   expert's weights are read once for all its tokens. */
struct experts_job {
    const struct experts *op;
    int used;
    int *assignments;    /* [token][used]: each one's index in the sorted order */
    struct value hidden; /* per assignment to a present expert: gate (activated in place), up */
    struct value results;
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
        float *out = memset(row_of(job->op->out, row), 0, width * sizeof(float));
        for (int i = 0; i < job->used; i++) {
            int expert = row_of(job->op->routing, row)[i];
            if (!job->op->results && !job->op->stack.addresses[expert]) continue; /* a GPU has it */
            const float *result = row_of(job->results, job->assignments[row * job->used + i]);
            float weight = row_of(job->op->routing, row)[job->used + i];
            for (int at = 0; at < width; at++) out[at] += weight * result[at];
        }
    }
}

/* Fills in `assignments`, the input row of each, and where each expert's assignments end. */
static void sort_by_expert(struct experts_job *job, int tokens, const float **inputs, int *ends) {
    const struct experts *op = job->op;
    memset(ends, 0, (op->stack.count + 1) * sizeof *ends);
    for (int row = 0; row < tokens; row++)
        for (int i = 0; i < job->used; i++) ends[(int)row_of(op->routing, row)[i] + 1]++;
    for (int e = 1; e < op->stack.count; e++) ends[e] += ends[e - 1];
    for (int row = 0; row < tokens; row++)
        for (int i = 0; i < job->used; i++) {
            int assignment = job->assignments[row * job->used + i] = ends[(int)row_of(op->routing, row)[i]]++;
            inputs[assignment] = row_of(op->x, row);
        }
}

/* `which` is 0 for the gate matrix, 1 for up and 2 for down. */
INLINE struct product expert_product(const struct experts *op, int expert, int which,
                                     const struct tile *tile, struct value out) {
    struct matrix all[3] = {op->stack.gate, op->stack.up, op->stack.down}, matrix = all[which];
    matrix.data = op->stack.addresses[expert];
    for (int before = 0; before < which; before++) matrix.data += matrix_bytes(all[before]);
    const float *bias = op->biases[which] ? op->biases[which] + (size_t)expert * matrix.rows : NULL;
    float scale = op->scales[which] ? op->scales[which][expert] : 1;
    return (struct product){matrix, tile, out, .bias = bias, .scale = scale, .factor = 1};
}

static void run_experts(const struct context *context, const void *arguments) {
    const struct experts *op = arguments;
    const struct stack *stack = &op->stack;
    struct team *team = context->team;
    int used = op->routing.width / 2, assignments = context->rows * used, width = stack->gate.rows;
    struct experts_job job = {op, used, scratch(team, assignments * sizeof(int))};
    job.hidden.stride = 2 * width + PANEL, job.results.stride = op->out.width + PANEL;
    job.hidden.data = scratch(team, assignments * job.hidden.stride * sizeof(float));
    job.results.data = op->results ? op->results : scratch(team, assignments * job.results.stride * sizeof(float));
    const float **inputs = scratch(team, assignments * sizeof *inputs);
    int ends[MAX_EXPERTS + 1];
    sort_by_expert(&job, context->rows, inputs, ends);

    int bound = imin(assignments, stack->count) + assignments / TILE, count = 0, present = 0;
    struct tile *in = scratch(team, 2 * bound * sizeof *in), *middle = in + bound;
    struct product *gate_up = scratch(team, 3 * bound * sizeof *gate_up), *down = gate_up + 2 * bound;
    for (int e = 0, assignment = 0; e < stack->count; assignment = ends[e++]) {
        if (stack->heat && !op->more_to_come) stack->heat[e] += ends[e] - assignment;
        for (; stack->addresses[e] && assignment < ends[e]; present += in[count].tokens, assignment += in[count++].tokens) {
            in[count].tokens = middle[count].tokens = imin(TILE, ends[e] - assignment);
            in[count].columns = op->x.width, middle[count].columns = width;
            for (int t = 0; t < in[count].tokens; t++) {
                in[count].rows[t] = inputs[assignment + t];
                middle[count].rows[t] = row_of(job.hidden, present + t);
            }
            gate_up[2 * count] = expert_product(op, e, 0, &in[count], offset_by(job.hidden, present, 0));
            gate_up[2 * count + 1] = expert_product(op, e, 1, &in[count], offset_by(job.hidden, present, width));
            down[count] = expert_product(op, e, 2, &middle[count], offset_by(job.results, assignment, 0));
        }
    }
    if (count) {
        multiply(team, in, count, gate_up, 2 * count);
        parallel_for(team, present, row_grain(2 * width), activate_task, &job);
        multiply(team, middle, count, down, count);
    }
    if (!op->more_to_come) parallel_for(team, context->rows, row_grain(used * op->out.width), combine_task, &job);
}
