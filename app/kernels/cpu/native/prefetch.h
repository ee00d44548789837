/* Keeps the memory busy with a panel's next blocks while the arithmetic runs. */

/* Bytes ahead. Several tokens compute for longer between two bursts of prefetches, so more must be
   on their way. */
enum { NEAR = 1280, FAR = 4608 };

/* Whether weights are best fetched into L1. Zen 5 then reads as fast beside four tokens' arithmetic
   as beside one's. Intel's L1 has too few fill buffers for that. */
INLINE bool prefetches_to_l1(void) {
#if LANES == 16
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* Prefetches the share of the panel that lies ahead of one part of a block. */
INLINE void prefetch_part(enum type type, const uint8_t *block, int part, bool is_one_token) {
    const int bytes = FORMATS[type].bytes * PANEL, share = bytes / (FORMATS[type].columns / 32);
    const uint8_t *from = block + part * share;
    if (prefetches_to_l1())
        UNROLL for (int at = 0; at < share; at += 64) __builtin_prefetch(from + FAR + at, 0, 3);
    else
        UNROLL for (int at = 0; at < share; at += 64)
            __builtin_prefetch(from + (is_one_token ? imax(NEAR, bytes) : FAR) + at, 0, 2);
    /* Without this, the compiler issues a block's prefetches in a burst, and most are dropped. */
    __asm__ volatile("" ::: "memory");
}
