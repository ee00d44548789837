/* Sharing a loop among a shard's threads. Only the thread that replays calls these. */
#pragma once

#include "common.h"

typedef void (*task)(const void *job, int begin, int end);

/* Runs `run` over [0, units) in pieces of at least `grain`, and returns when all are done.
   No result may depend on where the pieces are cut. */
void spread(struct team *team, int units, int grain, task run, const void *job);

int team_size(const struct team *team);

/* Memory that lasts until the operation ends. If there is none, the replay ends instead. */
void *borrow(struct team *team, size_t bytes);

/* The grain for a loop over rows of this width: less is not worth another core's cache misses. */
INLINE int row_grain(int width) { return ceil_div(8192, width); }
