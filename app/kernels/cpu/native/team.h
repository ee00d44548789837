/* Parallel loops and scratch memory. Only the thread that runs `replay` may use them. */
#pragma once

#include "common.h"

#include <pthread.h>

/* Any thread may call these three. `relax` is one turn of a spin loop, which later yields the core. */
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void relax(int *spins);
int64_t microseconds(void);

typedef void (*task)(const void *job, int begin, int end);

/* Runs `run` over [0, units) in pieces of at least `grain`, and returns when all are done.
   No result may depend on where the pieces are cut. */
void parallel_for(struct team *team, int units, int grain, task run, const void *job);

int team_size(const struct team *team);
/* The number of the thread that runs a task, below `team_size`. Any of them may ask. */
int team_member(void);

/* Allocates memory that lasts until the operation ends. If there is none, `replay` returns 1. */
void *scratch(struct team *team, size_t bytes);

/* The grain for a loop over rows of this width: less is not worth another core's cache misses. */
INLINE int row_grain(int width) { return ceil_div(8192, width); }
