/* The activations of a product: a tile of tokens' rows, rounded to 8 bits for quantized weights. */

enum { TILE = LANES == 8 ? 128 : 64 }; /* AVX2 dequantizes slowly, so more tokens share it */

/* 32 columns of one token, quantized to 8 bits. */
struct rounded {
    int8_t codes[32];
    float scale;
    float totals[3];    /* of the codes: the first 16, the last 16, and all */
    int32_t offsets[3]; /* -128 times each total, which corrects for weights stored as code + 128 */
};

/* Which of `totals` and `offsets` belongs to a run of a type. */
INLINE int total_index(enum type type, int run) { return FORMATS[type].run == 32 ? 2 : run; }

struct tile {
    int tokens, columns;
    const float *rows[TILE];
    struct rounded *rounded; /* [columns / 32][tokens], or null if no product needs it */
};

INLINE void round_32(const float *x, struct rounded *out) {
    enum { VECTORS = 32 / LANES };
    floats largest = {0}, sums[2] = {{0}};
    UNROLL for (int v = 0; v < VECTORS; v++)
        largest = greater(largest, (floats)((words)load(x + v * LANES) & 0x7fffffff));
    float top = max_of(largest), inverse = top > 1e-30f ? 127 / top : 0;
    ints codes[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
        floats shifted = fused(load(x + v * LANES), repeat(inverse), repeat(ROUNDER));
        codes[v] = (ints)shifted - (ints)repeat(ROUNDER);
        sums[2 * v / VECTORS] += shifted - ROUNDER;
    }
    store_32_bytes(out->codes, codes);
    float low = sum_of(sums[0]), high = sum_of(sums[1]), totals[3] = {low, high, low + high};
    out->scale = top * (1.f / 127);
    UNROLL for (int i = 0; i < 3; i++) out->totals[i] = totals[i], out->offsets[i] = -128 * totals[i];
}

/* A unit is 32 columns of one tile. All tiles have the same width. */
static void round_task(const void *job, int begin, int end) {
    const struct tile *tiles = job;
    int parts = tiles->columns / 32, part = begin % parts;
    const struct tile *tile = tiles + begin / parts;
    for (int unit = begin; unit < end; unit++) {
        for (int t = 0; t < tile->tokens; t++) {
            const float *x = tile->rows[t] + 32 * part;
            __builtin_prefetch(x + 32, 0, 2), __builtin_prefetch(x + 48, 0, 2); /* the next unit's */
            round_32(x, &tile->rounded[part * tile->tokens + t]);
        }
        if (++part == parts) part = 0, tile++;
    }
}

static struct rounded *rounded_scratch(struct team *team, int tokens, int columns) {
    return scratch(team, sizeof(struct rounded) * ((size_t)tokens * (columns / 32) + 1)); /* vnni.h reads one more */
}

static void round_tiles(struct team *team, struct tile *tiles, int count, struct rounded *memory) {
    int parts = tiles->columns / 32, tokens = 0;
    for (int i = 0; i < count; i++) tokens += tiles[i].tokens;
    for (int i = 0; i < count; memory += tiles[i++].tokens * parts) tiles[i].rounded = memory;
    parallel_for(team, count * parts, ceil_div(256 * count, tokens), round_task, tiles);
}
