/* Many products as one loop over their panels, and the matmul operation on top of that. */

/* out = residual + factor * (tile * matrix + bias). The values start at the tile's first token. */
struct product {
    struct matrix matrix;
    const struct tile *tile;
    struct value out, residual;
    const float *bias;
    float factor;
    int end; /* the number of panels up to and including its own */
};

static void finish_panel(const struct product *product, int panel, panel_sums *sums) {
    const struct product p = *product; /* a copy cannot alias the output */
    for (int t = 0, tokens = p.tile->tokens; t < tokens; t++)
        UNROLL for (int v = 0, at = panel * PANEL; v < PANEL_VECTORS; v++, at += LANES) {
            int left = p.matrix.rows - at;
            floats y = sums[t][v];
            if (p.bias) y += load_some(p.bias + at, left);
            y *= p.factor;
            if (p.residual.data) y += load_some(row_of(p.residual, t) + at, left);
            store_some(row_of(p.out, t) + at, y, left);
        }
}

static void run_panels(const struct product *p, int first, int count) {
    panel_sums sums[TILE];
    size_t bytes = panel_bytes(p->matrix.type, p->matrix.columns);
    int pairs = p->tile->tokens == 1 && is_quantized(p->matrix.type) ? count / 2 : 0;
    for (int i = 0, apart = count - pairs; i < apart; i++) {
        const uint8_t *panel = p->matrix.data + (first + i) * bytes;
        PANEL_KERNELS[p->matrix.type](panel, i < pairs ? apart * bytes : 0, p->tile, sums);
        finish_panel(p, first + i, sums);
        if (i < pairs) finish_panel(p, first + i + apart, sums + 1);
    }
}

static void product_task(const void *job, int begin, int end) {
    for (const struct product *p = job; begin < end; p++) {
        if (p->end <= begin) continue;
        int count = least(end, p->end) - begin;
        run_panels(p, begin - (p->end - ceil_div(p->matrix.rows, PANEL)), count);
        begin += count;
    }
}

static void multiply(struct team *team, struct tile *tiles, int tile_count,
                     struct product *products, int count) {
    int panels = 0;
    bool quantized = false;
    for (int i = 0; i < count; i++) {
        products[i].end = panels += ceil_div(products[i].matrix.rows, PANEL);
        quantized |= is_quantized(products[i].matrix.type);
    }
    if (quantized) round_tiles(team, tiles, tile_count);
    spread(team, panels, ceil_div(2048, tiles->columns * tiles->tokens), product_task, products);
}

/* The part of a value from one row and column on. */
INLINE struct value corner(struct value value, int row, int column) {
    if (value.data) value.data += row * value.stride + column;
    return value;
}

static void run_matmul(const struct context *context, const void *arguments) {
    const struct matmul *op = arguments;
    int tile_count = ceil_div(context->rows, TILE), count = 0;
    struct tile *tiles = borrow(context->team, tile_count * sizeof *tiles);
    struct product *products = borrow(context->team, tile_count * MAX_JOINED * sizeof *products);
    for (int i = 0, first = 0; i < tile_count; first += tiles[i++].tokens) {
        tiles[i].tokens = (context->rows - first) / (tile_count - i);
        tiles[i].columns = op->x.width;
        for (int t = 0; t < tiles[i].tokens; t++) tiles[i].rows[t] = row_of(op->x, first + t);
        for (int m = 0, column = 0; column < op->out.width; column += op->weights[m++].rows)
            products[count++] = (struct product){
                op->weights[m], &tiles[i], corner(op->out, first, column),
                corner(op->residual, first, column), op->biases[m], op->factor};
    }
    multiply(context->team, tiles, tile_count, products, count);
}
