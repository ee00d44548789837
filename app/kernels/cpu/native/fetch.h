/* Streams experts from their files, for the `experts` kernel. */
#pragma once

#include "formats.h"
#include "team.h"

/* One expert's reads in one run of the kernel. */
struct stream {
    struct streaming *streaming;
    uint8_t *is_unread;
    int tiles;        /* of its tokens; 0 if it is not streamed */
    uint8_t *buffers; /* for each thread: two packed panels, then a piece */
    size_t buffer_bytes;
};

/* The panels that are read or packed at a time: an even number that stays in a core's cache. */
INLINE int piece_panels(struct matrix m) { return 2 * imax(1, (160 << 10) / (2 * panel_bytes(m.type, m.columns))); }

/* Returns a stream for each expert, in scratch memory. `starts` has each one's first assignment. */
struct stream *open_streams(struct team *team, struct streaming *streaming, const struct stack *stack,
                            const int *starts, int tile);
/* Reads from `at` bytes into a matrix. Once a read fails, so do the expert's others. */
bool read_piece(const struct stream *stream, struct place place, size_t at, uint8_t *into, size_t bytes);
/* Counts the experts that could not be read. Returns whether there are none. */
bool close_streams(struct streaming *streaming, int count);
