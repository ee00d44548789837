/* The inner loop of a prefill with AVX2, for codes of fewer than 8 bits.

   `vpmaddubsw` multiplies unsigned bytes by signed ones. Here the token's bytes, plus 128, are the
   unsigned side, and the weights are a signed operand in memory. So one broadcast of a token serves
   both panels, and centred weights fit more products into a 16-bit sum. That sum starts at -128 times
   its weights. It may wrap on the way, but ends exact, so the bits are those of `accumulate`. */

enum { STAGED = 2 * PANEL_VECTORS, MIN_STAGED_TOKENS = 12 };

/* 32 columns of LANES rows. Its codes are signed, and `starts` begin its 16-bit sums. */
struct staged { _Alignas(64) struct quants weights; __m256i starts[4]; };

/* How many words of codes a 16-bit sum has room for. Codes lie around their `zero`, if any. */
INLINE int words_in_sum(enum type type) {
    int largest = FORMATS[type].zero > 1 ? FORMATS[type].zero : (1 << FORMATS[type].bits) - 1;
    return INT16_MAX / (2 * 127 * largest);
}

/* Which of the 16-bit sums `codes[i]` goes into. */
INLINE int sum_index(enum type type, int i) {
    const int words_in_run = FORMATS[type].run / 4, room = words_in_sum(type);
    return i / words_in_run * ceil_div(words_in_run, room) + i % words_in_run / room;
}

INLINE void stage(enum type type, struct pair pair, int vector, int part, struct staged *restrict out) {
    const int words_in_run = FORMATS[type].run / 4;
    struct quants w;
    __m256i starts[4] = {{0}};
    dequantize_from(type, pair, vector / 2, vector % 2, part, &w);
    UNROLL for (int i = 0; i < 8; i++) {
        int sum = sum_index(type, i);
        __m256i centred = _mm256_sub_epi8((__m256i)w.codes[i], _mm256_set1_epi8(FORMATS[type].zero));
        out->weights.codes[i] = (words)centred;
        out->starts[sum] = starts[sum] =
            _mm256_sub_epi16(starts[sum], _mm256_maddubs_epi16(_mm256_set1_epi8(-128), centred));
    }
    UNROLL for (int run = 0; run < 8 / words_in_run; run++) {
        out->weights.scale[run] = w.scale[run];
        if (FORMATS[type].has_min) out->weights.min[run] = w.min[run];
    }
}

/* The products of one token's 32 columns, before its scale. `biased` holds its codes plus 128. */
INLINE void multiply_token(enum type type, const struct staged *w, const struct rounded *x, const uint8_t *biased,
                           floats *products) {
    const int words_in_run = FORMATS[type].run / 4, room = words_in_sum(type);
    UNROLL for (int run = 0; run < 8 / words_in_run; run++) {
        __m256i pairs[STAGED] = {{0}};
        ints dots[STAGED] = {{0}};
        UNROLL for (int n = 0, i = run * words_in_run; n < words_in_run; n++, i++) {
            __m256i four = (__m256i)repeat_word(biased + 4 * i);
            UNROLL for (int v = 0; v < STAGED; v++) {
                __m256i product = _mm256_maddubs_epi16(four, (__m256i)w[v].weights.codes[i]);
                pairs[v] = _mm256_add_epi16(n % room ? pairs[v] : w[v].starts[sum_index(type, i)], product);
                __asm__("" : "+x"(pairs[v])); /* add as products arrive, or they spill */
                if (n % room == room - 1 || n == words_in_run - 1)
                    dots[v] += (ints)_mm256_madd_epi16(pairs[v], _mm256_set1_epi16(1));
            }
        }
        UNROLL for (int v = 0; v < STAGED; v++)
            products[v] = add_run(type, &w[v].weights, run, to_floats(dots[v]), x, products[v]);
    }
}

/* Writes one token's codes for a whole block, plus 128. */
INLINE void add_128(enum type type, const struct rounded *x, int tokens, uint8_t (*biased)[32]) {
    const int parts = FORMATS[type].columns / 32;
    UNROLL for (int part = 0; part < parts; part++)
        store(biased[part], (floats)((words)load(x[part * tokens].codes) ^ 0x80808080));
}

/* Dequantizes a block of both panels, then multiplies it by each token with the sums in registers.
   Without a second panel, the first is computed twice. */
INLINE void multiply_staged(enum type type, struct pair pair, const struct rounded *x, int tokens,
                            panel_sums (*restrict sums)[TILE]) {
    const int parts = FORMATS[type].columns / 32;
    struct staged w[8 * STAGED];
    uint8_t biased[2][8][32]; /* written a token ahead, since loading a fresh store is slow */
    add_128(type, x, tokens, biased[0]);
    ROLLED for (int n = 0; n < parts * STAGED; n++) stage(type, pair, n % STAGED, n / STAGED, w + n);
    for (int t = 0; t < tokens; t++) {
        floats acc[STAGED];
        add_128(type, x + imin(t + 1, tokens - 1), tokens, biased[~t & 1]);
        __asm__("" : "+m"(w)); /* or the compiler loads the weights, and spills them */
        UNROLL for (int v = 0; v < STAGED; v++) acc[v] = sums[v / 2][t][v % 2];
        ROLLED for (int part = 0; part < parts; part++) {
            const struct rounded *own = x + part * tokens + t;
            floats products[STAGED] = {{0}};
            __builtin_prefetch(own + 4);
            multiply_token(type, w + part * STAGED, own, biased[t & 1][part], products);
            UNROLL for (int v = 0; v < STAGED; v++) acc[v] = fused(products[v], repeat(own->scale), acc[v]);
        }
        UNROLL for (int v = 0; v < STAGED; v++) sums[v / 2][t][v % 2] = acc[v];
    }
}
