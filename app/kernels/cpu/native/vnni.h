/* The inner loop of a prefill with AVX-512 VNNI. Its 32 registers hold 32 columns of both panels,
   so each word of a token is loaded once for the two, and several tokens' sums hide the latency. */

enum { STRIP_TOKENS = 4 };

/* Whether codes are stored as the weight + 128. A token's offset then cancels the zero for free. */
INLINE bool is_biased(enum type type) { return !FORMATS[type].has_min; }

INLINE void multiply_tokens(enum type type, const struct quants w[2], const struct rounded *x, int tokens,
                            panel_sums *restrict first, panel_sums *restrict second) {
    const int words_in_run = FORMATS[type].run / 4;
    floats products[STRIP_TOKENS][2] = {{{0}}};
    UNROLL for (int run = 0; run < 8 / words_in_run; run++) {
        __m512i dots[STRIP_TOKENS][2];
        UNROLL for (int t = 0; t < tokens; t++)
            dots[t][0] = dots[t][1] = _mm512_set1_epi32(is_biased(type) ? x[t].offsets[total_index(type, run)] : 0);
        UNROLL for (int i = run * words_in_run; i < (run + 1) * words_in_run; i++)
            UNROLL for (int t = 0; t < tokens; t++) {
                __m512i four = (__m512i)repeat_word(x[t].codes + 4 * i);
                UNROLL for (int p = 0; p < 2; p++) /* the intrinsic costs needless moves in GCC */
                    __asm__("vpdpbusd %2, %1, %0" : "+v"(dots[t][p]) : "v"(w[p].codes[i]), "v"(four));
            }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int p = 0; p < 2; p++)
                products[t][p] = add_run(type, &w[p], run, to_floats((ints)dots[t][p]), x + t, products[t][p]);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        first[t][0] = fused(products[t][0], repeat(x[t].scale), first[t][0]);
        second[t][0] = fused(products[t][1], repeat(x[t].scale), second[t][0]);
    }
}

/* Without a second panel, the first is computed twice. One token's sums would wait for each other,
   so an odd count is rounded up, and the extra sums are never read. */
INLINE void multiply_part(enum type type, struct pair pair, int part, const struct rounded *x, int tokens,
                          panel_sums (*sums)[TILE]) {
    struct quants w[2];
    UNROLL for (int p = 0; p < 2; p++) {
        dequantize_from(type, pair, p, 0, part, &w[p]);
        if (is_biased(type)) UNROLL for (int i = 0; i < 8; i++)
            w[p].codes[i] = (words)_mm512_add_epi8((__m512i)w[p].codes[i], _mm512_set1_epi8(128 - FORMATS[type].zero));
    }
    int t = 0;
    for (; t + 2 < tokens; t += STRIP_TOKENS) multiply_tokens(type, w, x + t, STRIP_TOKENS, sums[0] + t, sums[1] + t);
    if (t < tokens) multiply_tokens(type, w, x + t, 2, sums[0] + t, sums[1] + t);
}
