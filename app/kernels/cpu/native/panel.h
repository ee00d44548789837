/* A panel of weights times a tile of tokens. Each sum runs over the columns from first to last,
   in every variant, so all give the same bits. */

enum { PANEL_VECTORS = PANEL / LANES };

typedef floats panel_sums[PANEL_VECTORS]; /* one token's */

/* Adds one run's share to the product of 32 columns. `dots` holds the sums of (code - zero) * x. */
INLINE floats add_run(enum type type, const struct quants *w, int run, floats dots, const struct rounded *x,
                      floats product) {
    product = run ? fused(dots, w->scale[run], product) : dots * w->scale[run];
    if (!FORMATS[type].has_min) return product;
    return fused(-w->min[run], repeat(x->totals[total_index(type, run)]), product);
}

INLINE floats accumulate(enum type type, const struct quants *w, const struct rounded *x, floats sum) {
    const struct format format = FORMATS[type];
    floats product = {0};
    UNROLL for (int run = 0; run < 32 / format.run; run++) {
        int total = total_index(type, run);
        floats dots = to_floats(
            dot(w->codes + 4 * run, x->codes + 16 * run, format.run / 4, format.bits, x->offsets[total]));
        if (format.zero) dots = fused(repeat(-format.zero), repeat(x->totals[total]), dots); /* exact */
        product = add_run(type, w, run, dots, x, product);
    }
    return fused(product, repeat(x->scale), sum);
}

/* Runs a statement for each 32 columns of a block. Eight copies of a long one would
   overflow the processor's micro-op cache. */
#define EACH_PART(is_long, statement) \
    if (is_long) { ROLLED for (int part = 0; part < 8; part++) statement; } \
    else { UNROLL_PARTS for (int part = 0; part < parts; part++) statement; }

INLINE void one_token_part(enum type type, const struct source *sources, int part, const struct rounded *x, floats *sums) {
    prefetch_part(type, sources->block, part, true);
    UNROLL_PARTS for (int v = 0; v < PANEL_VECTORS; v++) {
        struct quants w;
        dequantize(type, sources[v], part, &w);
        sums[v] = accumulate(type, &w, x + part, sums[v]);
    }
}

/* A single token is memory-bound, and memory delivers more from two streams than from one. So the
   loop alternates between the two panels, a block at a time. */
INLINE void one_token(enum type type, const uint8_t *panel, size_t apart, const struct tile *tile,
                      panel_sums (*sums)[TILE]) {
    const int parts = FORMATS[type].columns / 32, panels = apart ? 2 : 1;
    const struct rounded *x = tile->rounded, *end = x + tile->columns / 32;
    for (; x < end; x += parts, panel += FORMATS[type].bytes * PANEL)
        for (int i = 0; i < panels; i++) {
            struct source sources[PANEL_VECTORS];
            block_indices indices[PANEL_VECTORS];
            panel_sums acc;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                write_indices(type, panel + i * apart, v * LANES, indices + v);
                sources[v] = open_block(type, panel + i * apart, v * LANES, indices + v), acc[v] = sums[i][0][v];
            }
            EACH_PART(is_gathered(type), one_token_part(type, sources, part, x, acc))
            memcpy(sums[i], acc, sizeof acc);
        }
}

/* The same block of two panels. `apart` is 0 if there is only one. */
struct pair { const uint8_t *block; size_t apart; block_indices (*indices)[PANEL_VECTORS]; };

INLINE void dequantize_from(enum type type, struct pair pair, int panel, int vector, int part, struct quants *w) {
    const uint8_t *block = pair.block + panel * pair.apart;
    if (!vector) prefetch_part(type, block, part, false);
    dequantize(type, open_block(type, block, vector * LANES, &pair.indices[panel][vector]), part, w);
}

#if LANES == 8
#include "maddubs.h"
#endif
#if LANES == 16
#include "vnni.h"
#else
/* Dequantizes 32 columns of each panel into registers, and multiplies them by every token. */
INLINE void multiply_part(enum type type, struct pair pair, int part, const struct rounded *x, int tokens,
                          panel_sums (*restrict sums)[TILE]) {
    for (int i = 0; i < (pair.apart ? 2 : 1); i++)
        UNROLL_PARTS for (int v = 0; v < PANEL_VECTORS; v++) {
            struct quants w;
            dequantize_from(type, pair, i, v, part, &w);
            for (int t = 0; t < tokens; t++) sums[i][t][v] = accumulate(type, &w, x + t, sums[i][t][v]);
        }
}
#endif

INLINE void many_tokens(enum type type, const uint8_t *panel, size_t apart, const struct tile *tile,
                        panel_sums (*sums)[TILE]) {
    const int parts = FORMATS[type].columns / 32, tokens = tile->tokens;
    const struct rounded *x = tile->rounded, *end = x + tile->columns / 32 * tokens;
    block_indices indices[2][PANEL_VECTORS];
    for (struct pair pair = {panel, apart, indices}; x < end; x += parts * tokens) {
        for (int i = 0; i < 2; i++)
            for (int v = 0; v < PANEL_VECTORS; v++) write_indices(type, pair.block + i * apart, v * LANES, &indices[i][v]);
#if LANES == 8
        if (FORMATS[type].bits < 8 && tokens >= MIN_STAGED_TOKENS) multiply_staged(type, pair, x, tokens, sums);
        else
#endif
        EACH_PART(FORMATS[type].entries || (LANES == 16 && parts == 8), multiply_part(type, pair, part, x + part * tokens, tokens, sums))
        pair.block += FORMATS[type].bytes * PANEL;
    }
}

INLINE void quantized_panels(enum type type, const uint8_t *panel, size_t apart, const struct tile *tile,
                             panel_sums (*sums)[TILE]) {
    for (int i = 0; i < 2; i++) memset(sums[i], 0, (tile->tokens + tile->tokens % 2) * sizeof **sums);
    if (tile->tokens == 1) one_token(type, panel, apart, tile, sums);
    else many_tokens(type, panel, apart, tile, sums);
}

/* With float weights the sums stay in registers, for `tokens` tokens at a time. */
INLINE void float_strip(enum type type, const uint8_t *panel, const float *const *rows, int columns,
                        int tokens, panel_sums *sums) {
    floats acc[12 / PANEL_VECTORS][PANEL_VECTORS] = {{{0}}};
    for (int i = 0; i < columns; i++, panel += FORMATS[type].bytes * PANEL) {
        __builtin_prefetch(panel + 2 * NEAR);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            floats w = load_as(type, panel, v * LANES);
            UNROLL for (int t = 0; t < tokens; t++) acc[t][v] = fused(w, repeat(rows[t][i]), acc[t][v]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = acc[t][v];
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

/* Multiplies a panel by a tile, and also the panel `apart` bytes later unless `apart` is 0. */
typedef void (*panel_kernel)(const uint8_t *panel, size_t apart, const struct tile *tile,
                             panel_sums (*sums)[TILE]);

#define PANEL_KERNEL(T) \
    static void panel_##T(const uint8_t *panel, size_t apart, const struct tile *tile, \
                          panel_sums (*sums)[TILE]) { \
        if (is_quantized(T)) quantized_panels(T, panel, apart, tile, sums); \
        else for (int i = 0; i < (apart ? 2 : 1); i++) float_panel(T, panel + i * apart, tile, sums[i]); \
    }
#define ENTRY(T) [T] = panel_##T,
FLOAT_TYPES(PANEL_KERNEL)
QUANTIZED_TYPES(PANEL_KERNEL)
static const panel_kernel PANEL_KERNELS[] = {FLOAT_TYPES(ENTRY) QUANTIZED_TYPES(ENTRY)};
#undef ENTRY
