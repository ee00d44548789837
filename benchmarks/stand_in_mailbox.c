/* Takes a GPU's place at a mailbox: it posts one token for each request, and waits for the sum. */
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* `words` are the requests and `routings` their rows. Each request's seconds go to `seconds`. */
void post_all(int64_t *request, const int64_t *answer, float *x, float *routing, const float *out, int width,
              int used, const int64_t *words, const float *routings, int count, double gap, double *seconds) {
    float own[width];
    for (int i = 0; i < count; i++) {
        for (int at = 0; at < width; at++) own[at] = (at + i) % 17 / 8.f - 1;
        for (double until = now() + gap; now() < until;) {} /* attention, and the router */
        double started = now();
        memcpy(x, own, sizeof own);
        memcpy(routing, routings + 2 * used * i, 2 * used * sizeof(float));
        __atomic_store_n(request, words[i], __ATOMIC_RELEASE);
        while (__atomic_load_n(answer, __ATOMIC_ACQUIRE) != words[i]) sched_yield();
        memcpy(own, out, sizeof own);
        __asm__ volatile("" : : "r"(own) : "memory");
        seconds[i] = now() - started;
    }
}
