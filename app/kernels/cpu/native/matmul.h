/* Runs many products as one parallel loop over their panels. The matmul operation builds on it. */

/* out = residual + factor * (tile * matrix * scale + bias), from the tile's first token on. */
struct product {
    struct matrix matrix;
    const struct tile *tile;
    struct value out, residual;
    const float *bias;
    float scale, factor;
    /* If set, the matrix is in a file, and the product covers all of that stream's tiles. */
    const struct stream *stream;
    struct place place;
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

/* The part of a value from one row and column on. */
INLINE struct value offset_by(struct value value, int row, int column) {
    if (value.data) value.data += row * value.stride + column;
    return value;
}

/* Multiplies the panel at `data`, and also the one `apart` panels later unless `apart` is 0. */
INLINE void run_pair(const struct product *p, const uint8_t *data, int panel, int apart) {
    panel_sums sums[2][TILE];
    /* Each token's row is a cache miss of its own, and stores would wait for them one by one. */
    for (int t = 0; t < p->tile->tokens; t++)
        UNROLL for (int at = panel, i = 0; i < 2; i++, at += apart) {
            __builtin_prefetch(row_of(p->out, t) + at * PANEL, 1, 2);
            if (p->residual.data) __builtin_prefetch(row_of(p->residual, t) + at * PANEL, 0, 2);
        }
    PANEL_KERNELS[p->matrix.type](data, apart * panel_bytes(p->matrix.type, p->matrix.columns), p->tile, sums);
    finish_panel(p, panel, sums[0]);
    if (apart) finish_panel(p, panel + apart, sums[1]);
}

/* Multiplies a range of panels, pairing each of its first half with one of its second half. */
static void run_panels(const struct product *p, int first, int end) {
    size_t bytes = panel_bytes(p->matrix.type, p->matrix.columns);
    for (int panel = first, apart = ceil_div(end - first, 2); panel < first + apart; panel++)
        run_pair(p, p->matrix.data + panel * bytes, panel, panel + apart < end ? apart : 0);
}

/* Does the same for a matrix in a file. Each piece is read, packed and multiplied by every tile
   while it is in this core's cache, so the weights pass through memory once. */
static void stream_panels(const struct product *p, int first, int end) {
    struct matrix m = p->matrix;
    size_t bytes = panel_bytes(m.type, m.columns);
    uint8_t *pair = p->stream->buffers + team_member() * p->stream->buffer_bytes, *piece = pair + 2 * bytes;
    for (int stop; first < end; first = stop) {
        stop = imin(end, first + piece_panels(m));
        int rows = imin(stop * PANEL, m.rows) - first * PANEL;
        if (!read_piece(p->stream, p->place, first * bytes, piece, rows * (bytes / PANEL))) return;
        for (int panel = first; panel < stop; panel += 2, rows -= 2 * PANEL) {
            pack_with(LANES, m.type, piece + (panel - first) * bytes, imin(rows, 2 * PANEL), m.columns, pair);
            for (struct product each = *p; each.tile < p->tile + p->stream->tiles; each.tile++) {
                run_pair(&each, pair, panel, panel + 1 < stop);
                each.out = offset_by(each.out, each.tile->tokens, 0);
            }
        }
    }
}

/* A unit is two panels of one product. */
static void product_task(const void *job, int begin, int end) {
    for (const struct product *p = job; begin < end; p++) {
        if (p->end <= begin) continue;
        int start = p->end - panel_pairs(p->matrix), stop = imin(end, p->end);
        int panels = imin(2 * (stop - start), ceil_div(p->matrix.rows, PANEL));
        (p->stream ? stream_panels : run_panels)(p, 2 * (begin - start), panels);
        begin = stop;
    }
}

/* `rounded` has room for all the tiles. */
static void multiply(struct team *team, struct tile *tiles, int tile_count, struct rounded *rounded,
                     struct product *products, int count) {
    int pairs = 0;
    bool quantized = false;
    for (int i = 0; i < count; i++) {
        products[i].end = pairs += panel_pairs(products[i].matrix);
        quantized |= is_quantized(products[i].matrix.type);
    }
    if (quantized) round_tiles(team, tiles, tile_count, rounded);
    parallel_for(team, pairs, ceil_div(1024, tiles->columns * tiles->tokens), product_task, products);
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
    multiply(context->team, tiles, tile_count, rounded_scratch(context->team, context->rows, op->x.width), products, count);
}
