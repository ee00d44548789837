/* Parallel loops and scratch memory. Only the thread that runs `replay` may call these. */
#pragma once

#include "common.h"

typedef void (*task)(const void *job, int begin, int end);

/* Runs `run` over [0, units) in pieces of at least `grain`, and returns when all are done.
   No result may depend on where the pieces are cut. */
void parallel_for(struct team *team, int units, int grain, task run, const void *job);

int team_size(const struct team *team);

/* Allocates memory that lasts until the operation ends. If there is none, `replay` returns 1. */
void *scratch(struct team *team, size_t bytes);

/* The grain for a loop over rows of this width: less is not worth another core's cache misses. */
INLINE int row_grain(int width) { return ceil_div(8192, width); }
