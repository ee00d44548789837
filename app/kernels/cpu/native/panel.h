/* A panel of weights times a tile of tokens. Each sum runs over the columns from first to last,
   in every variant, so all give the same bits. */

enum { PANEL_VECTORS = PANEL / LANES, AHEAD = 1280 /* bytes to prefetch, or a block if that is more */ };

typedef floats panel_sums[PANEL_VECTORS]; /* one token's */

INLINE void prefetch(const uint8_t *from, int bytes) {
    UNROLL for (int at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 2);
    /* Or the compiler gathers a whole block's into one burst, and the processor drops most. */
    __asm__ volatile("" ::: "memory");
}

INLINE floats accumulate(enum type type, const struct decoded *w, const struct rounded *x, floats sum) {
    int bits = FORMATS[type].bits;
    if (FORMATS[type].run == 32) {
        floats product = to_floats(dot(w->codes, x->codes, 8, bits, x->total)) * w->scale[0];
        if (bits < 8) sum = fused(-w->min[0], repeat(x->sum), sum);
        return fused(product, repeat(x->scale), sum);
    }
    floats product = to_floats(dot(w->codes, x->codes, 4, bits, 0)) * w->scale[0];
    product = fused(to_floats(dot(w->codes + 4, x->codes + 16, 4, bits, 0)), w->scale[1], product);
    UNROLL for (int run = 0; run < 2; run++) sum = fused(-w->min[run], repeat(x->run_sums[run]), sum);
    return fused(product, repeat(x->scale), sum);
}

/* Weights are decoded once into registers, and meet every token there. */
INLINE void quantized_block(enum type type, const uint8_t *block, const struct rounded *x, int tokens,
                            panel_sums *restrict sums) {
    const int parts = FORMATS[type].columns / 32, bytes = FORMATS[type].bytes * PANEL;
    const int share = bytes / parts / PANEL_VECTORS;
    UNROLL_PARTS for (int part = 0; part < parts; part++, x += tokens)
        UNROLL_PARTS for (int v = 0; v < PANEL_VECTORS; v++) {
            prefetch(block + most(AHEAD, bytes) + (part * PANEL_VECTORS + v) * share, share);
            struct decoded w;
            decode(type, (struct source){block, v * LANES}, part, &w);
            for (int t = 0; t < tokens; t++) sums[t][v] = accumulate(type, &w, x + t, sums[t][v]);
        }
}

/* One token waits for memory, which delivers more from two places at once than from one. So it may
   be given a second panel, `apart` bytes on, whose sums then follow the first's. */
INLINE void quantized_panel(enum type type, const uint8_t *block, size_t apart,
                            const struct tile *tile, panel_sums *sums) {
    const int parts = FORMATS[type].columns / 32, tokens = tile->tokens, panels = apart ? 2 : 1;
    const struct rounded *x = tile->rounded, *end = x + tile->columns / 32 * tokens;
    memset(sums, 0, panels * tokens * sizeof *sums);
    for (; x < end; x += parts * tokens, block += FORMATS[type].bytes * PANEL) {
        if (tokens > 1) quantized_block(type, block, x, tokens, sums);
        else for (int i = 0; i < panels; i++) {
            panel_sums held;
            memcpy(held, sums + i, sizeof held);
            quantized_block(type, block + i * apart, x, 1, &held);
            memcpy(sums + i, held, sizeof held);
        }
    }
}

/* With float weights it is the sums that stay in registers, for `tokens` tokens at a time. */
INLINE void float_strip(enum type type, const uint8_t *panel, const float *const *rows, int columns,
                        int tokens, panel_sums *sums) {
    floats held[12 / PANEL_VECTORS][PANEL_VECTORS] = {{{0}}};
    for (int i = 0; i < columns; i++, panel += FORMATS[type].bytes * PANEL) {
        __builtin_prefetch(panel + 2 * AHEAD);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            floats w = load_as(type, panel, v * LANES);
            UNROLL for (int t = 0; t < tokens; t++) held[t][v] = fused(w, repeat(rows[t][i]), held[t][v]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = held[t][v];
}

INLINE void float_panel(enum type type, const uint8_t *panel, const struct tile *tile, panel_sums *sums) {
    enum { WIDE = 12 / PANEL_VECTORS };
    int t = 0;
    for (; t + WIDE <= tile->tokens; t += WIDE)
        float_strip(type, panel, tile->rows + t, tile->columns, WIDE, sums + t);
    for (; t + 2 <= tile->tokens; t += 2)
        float_strip(type, panel, tile->rows + t, tile->columns, 2, sums + t);
    if (t < tile->tokens) float_strip(type, panel, tile->rows + t, tile->columns, 1, sums + t);
}

typedef void (*panel_kernel)(const uint8_t *panel, size_t apart, const struct tile *tile,
                             panel_sums *sums);

#define PANEL_KERNEL(T) \
    static void panel_##T(const uint8_t *panel, size_t apart, const struct tile *tile, \
                          panel_sums *sums) { \
        if (is_quantized(T)) quantized_panel(T, panel, apart, tile, sums); \
        else float_panel(T, panel, tile, sums); \
    }
#define ENTRY(T) [T] = panel_##T,
FLOAT_TYPES(PANEL_KERNEL)
QUANTIZED_TYPES(PANEL_KERNEL)
static const panel_kernel PANEL_KERNELS[] = {FLOAT_TYPES(ENTRY) QUANTIZED_TYPES(ENTRY)};
#undef ENTRY
