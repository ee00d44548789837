/* Runs many products as one parallel loop over their panels. The matmul operation builds on it. */

/* out = residual + factor * (tile * matrix * scale + bias), from the tile's first token on. */
struct product {
    struct matrix matrix;
    const struct tile *tile;
    struct value out, residual;
    const float *bias;
    float scale, factor;
    int end; /* the panel pairs of this product and all earlier ones */
};

static void finish_panel(const struct product *product, int panel, panel_sums *sums) {
    const struct product p = *product; /* a copy cannot alias the output */
    for (int t = 0, tokens = p.tile->tokens; t < tokens; t++)
        UNROLL for (int v = 0, at = panel * PANEL; v < PANEL_VECTORS; v++, at += LANES) {
            int left = p.matrix.rows - at;
            floats y = sums[t][v] * p.scale;
            if (p.bias) y += load_some(p.bias + at, left);
            y *= p.factor;
            if (p.residual.data) y += load_some(row_of(p.residual, t) + at, left);
            store_some(row_of(p.out, t) + at, y, left);
        }
}

INLINE int panel_pairs(struct matrix matrix) { return ceil_div(matrix.rows, 2 * PANEL); }

/* Multiplies a range of panels, pairing each of its first half with one of its second half. */
static void run_panels(const struct product *p, int first, int end) {
    panel_sums sums[2][TILE];
    size_t bytes = panel_bytes(p->matrix.type, p->matrix.columns);
    for (int panel = first, apart = ceil_div(end - first, 2); panel < first + apart; panel++) {
        bool is_pair = panel + apart < end;
        PANEL_KERNELS[p->matrix.type](p->matrix.data + panel * bytes, is_pair ? apart * bytes : 0, p->tile, sums);
        finish_panel(p, panel, sums[0]);
        if (is_pair) finish_panel(p, panel + apart, sums[1]);
    }
}

/* A unit is two panels of one product. */
static void product_task(const void *job, int begin, int end) {
    for (const struct product *p = job; begin < end; p++) {
        if (p->end <= begin) continue;
        int start = p->end - panel_pairs(p->matrix), stop = imin(end, p->end);
        run_panels(p, 2 * (begin - start), imin(2 * (stop - start), ceil_div(p->matrix.rows, PANEL)));
        begin = stop;
    }
}

static void multiply(struct team *team, struct tile *tiles, int tile_count,
                     struct product *products, int count) {
    int pairs = 0;
    bool quantized = false;
    for (int i = 0; i < count; i++) {
        products[i].end = pairs += panel_pairs(products[i].matrix);
        quantized |= is_quantized(products[i].matrix.type);
    }
    if (quantized) round_tiles(team, tiles, tile_count);
    parallel_for(team, pairs, ceil_div(1024, tiles->columns * tiles->tokens), product_task, products);
}

/* The part of a value from one row and column on. */
INLINE struct value offset_by(struct value value, int row, int column) {
    if (value.data) value.data += row * value.stride + column;
    return value;
}

static void run_matmul(const struct context *context, const void *arguments) {
    const struct matmul *op = arguments;
    int tile_count = ceil_div(context->rows, TILE), count = 0;
    struct tile *tiles = scratch(context->team, tile_count * sizeof *tiles);
    struct product *products = scratch(context->team, tile_count * MAX_JOINED * sizeof *products);
    for (int i = 0, first = 0; i < tile_count; first += tiles[i++].tokens) {
        tiles[i].tokens = (context->rows - first) / (tile_count - i);
        tiles[i].columns = op->x.width;
        for (int t = 0; t < tiles[i].tokens; t++) tiles[i].rows[t] = row_of(op->x, first + t);
        for (int m = 0, column = 0; column < op->out.width; column += op->weights[m++].rows)
            products[count++] = (struct product){
                op->weights[m], &tiles[i], offset_by(op->out, first, column),
                offset_by(op->residual, first, column), op->biases[m], op->scales[m] ? *op->scales[m] : 1, op->factor};
    }
    multiply(context->team, tiles, tile_count, products, count);
}
