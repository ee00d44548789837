/* Hyper-connections: several residual streams, side by side in one row. */

INLINE float sigmoid_of(float x) { return sigmoid(repeat(x))[0]; }

INLINE void add_scaled_row(const float *restrict x, float factor, float *restrict out, int width) {
    for (int i = 0; i < width; i++) out[i] += x[i] * factor;
}

ROW_KERNEL(collapse, op->streams.width) {
    int width = op->out.width;
    float *out = memset(row_of(op->out, row), 0, width * sizeof(float));
    for (int s = 0; s < op->logits.width; s++) {
        float share = sigmoid_of(row_of(op->logits, row)[s] * op->scale[0] + op->base[s]) + op->eps;
        add_scaled_row(row_of(op->streams, row) + s * width, share, out, width);
    }
}

/* Divides each line of a square matrix by its sum. `apart` and `step` are the two strides. */
INLINE void normalize_lines(float *matrix, int count, int apart, int step, float eps) {
    for (float *line = matrix; line < matrix + count * apart; line += apart) {
        float sum = 0;
        for (int i = 0; i < count; i++) sum += line[i * step];
        for (int i = 0; i < count; i++) line[i * step] /= sum + eps;
    }
}

/* Computes mixing[from][to]: a softmax of each row, then Sinkhorn iterations. */
static void mixing_matrix(const struct expand *op, const float *logits, int count, float *mixing) {
    for (int i = 0; i < count * count; i++) mixing[i] = logits[i] * op->scale[2] + op->base[2 * count + i];
    for (float *line = mixing; line < mixing + count * count; line += count) {
        float max = -INFINITY;
        for (int i = 0; i < count; i++) max = fmaxf(max, line[i]);
        for (int i = 0; i < count; i++) line[i] = expf(line[i] - max);
    }
    normalize_lines(mixing, count, count, 1, 0);
    for (int i = 0; i < count * count; i++) mixing[i] += op->eps;
    for (int pass = 0; pass < 2 * op->rounds - 1; pass++)
        normalize_lines(mixing, count, pass % 2 ? count : 1, pass % 2 ? 1 : count, op->eps);
}

ROW_KERNEL(expand, 4 * op->out.width) {
    int width = op->x.width, count = op->out.width / width;
    const float *logits = row_of(op->logits, row);
    float mixing[MAX_STREAMS * MAX_STREAMS];
    mixing_matrix(op, logits + count, count, mixing);
    for (int to = 0; to < count; to++) {
        float *out = row_of(op->out, row) + to * width;
        scale_row(row_of(op->x, row), 2 * sigmoid_of(logits[to] * op->scale[1] + op->base[count + to]), NULL, out, width);
        for (int from = 0; from < count; from++)
            add_scaled_row(row_of(op->streams, row) + from * width, mixing[from * count + to], out, width);
    }
}
