/* The inner loop of a prefill with AVX2, for codes of fewer than 8 bits.

   `vpmaddubsw` multiplies unsigned bytes by signed ones. Here the token's bytes, plus 128, are the
   unsigned side, and the weights are a signed operand in memory. So one broadcast of a token serves
   both panels, and centred weights fit more products into a 16-bit sum. That sum starts at -128 times
   its weights. It may wrap around on the way, but ends exact, so the bits are those of `accumulate`. */

enum { STAGED = 2 * PANEL_VECTORS, LEAST_STAGED_TOKENS = 12 };

/* 32 columns of LANES rows. Its codes are signed, and `starts[i]` begins a 16-bit sum at `codes[i]`. */
struct staged { struct decoded weights; __m256i starts[8]; };

/* How many words of codes a 16-bit sum has room for. Codes lie around their `zero`, if any. */
INLINE int words_in_sum(enum type type) {
    int largest = FORMATS[type].zero > 1 ? FORMATS[type].zero : (1 << FORMATS[type].bits) - 1;
    return INT16_MAX / (2 * 127 * largest);
}

INLINE void stage(enum type type, struct pair pair, int vector, int part, struct staged *restrict out) {
    const int words_in_run = FORMATS[type].run / 4;
    struct decoded w;
    __m256i starts[8] = {{0}};
    decode_from(type, pair, vector / 2, vector % 2, part, &w);
    UNROLL for (int i = 0; i < 8; i++) {
        int first = i - i % words_in_run % words_in_sum(type);
        __m256i centred = _mm256_sub_epi8((__m256i)w.codes[i], _mm256_set1_epi8(FORMATS[type].zero));
        out->weights.codes[i] = (words)centred;
        out->starts[first] = starts[first] =
            _mm256_sub_epi16(starts[first], _mm256_maddubs_epi16(_mm256_set1_epi8(-128), centred));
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
                pairs[v] = _mm256_add_epi16(n % room ? pairs[v] : w[v].starts[i], product);
                __asm__("" : "+x"(pairs[v])); /* add as products arrive, or they spill */
                if (n % room == room - 1 || n == words_in_run - 1)
                    dots[v] += (ints)_mm256_madd_epi16(pairs[v], _mm256_set1_epi16(1));
            }
        }
        UNROLL for (int v = 0; v < STAGED; v++)
            products[v] = add_run(type, &w[v].weights, run, to_floats(dots[v]), x, products[v]);
    }
}

/* As `multiply_part`. Without a second panel, the first is computed twice. */
INLINE void multiply_staged(enum type type, struct pair pair, int part, const struct rounded *x, int tokens,
                            panel_sums (*restrict sums)[TILE]) {
    struct staged w[STAGED];
    uint8_t biased[TILE][32];
    for (int t = 0; t < tokens; t++) store(biased[t], (floats)((words)load(x[t].codes) ^ 0x80808080));
    ROLLED for (int v = 0; v < STAGED; v++) stage(type, pair, v, part, w + v);
    for (int t = 0; t < tokens; t++) {
        floats products[STAGED] = {{0}};
        __asm__("" : "+m"(w)); /* or the compiler copies the weights to registers, and spills them */
        __builtin_prefetch(x + tokens + t);
        multiply_token(type, w, x + t, biased[t], products);
        UNROLL for (int v = 0; v < STAGED; v++)
            sums[v / 2][t][v % 2] = fused(products[v], repeat(x[t].scale), sums[v / 2][t][v % 2]);
    }
}
