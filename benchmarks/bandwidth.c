/* bandwidth THREADS: prints the most bytes a second that so many threads can read from memory. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 512 << 20, LINE = 64, AHEAD = 2048 };

static int streams;

static void *read_all(void *memory) {
    size_t each = BYTES / streams, sum = 0;
    for (size_t at = 0; at < each; at += LINE)
        for (int stream = 0; stream < streams; stream++) {
            const char *line = (char *)memory + stream * each + ((at + stream * 4160) & (each - 1));
            __builtin_prefetch(line + AHEAD);
            sum += *(const volatile size_t *)line;
        }
    return (void *)sum;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    size_t threads = atoi(arguments[1]);
    char *memory = aligned_alloc(2 << 20, threads * BYTES);
#ifdef MADV_HUGEPAGE
    madvise(memory, threads * BYTES, MADV_HUGEPAGE);
#endif
    memset(memory, 1, threads * BYTES);
    double best = 0;
    for (int run = 0; run < 16; run++) {
        pthread_t ids[threads];
        streams = 1 << run % 4;
        double started = now();
        for (size_t i = 0; i < threads; i++) pthread_create(&ids[i], NULL, read_all, memory + i * BYTES);
        for (size_t i = 0; i < threads; i++) pthread_join(ids[i], NULL);
        double speed = threads * BYTES / (now() - started);
        best = speed > best ? speed : best;
    }
    printf("%.0f\n", best);
}
