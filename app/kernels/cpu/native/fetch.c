/* Reads and packs experts into the slots of the expert cache, on all of a shard's threads. */
#define _GNU_SOURCE
#include "formats.h"
#include "team.h"

#include <stdatomic.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PIECE_BYTES = 160 << 10 };

struct packing {
    struct matrix matrices[3];
    int pieces[3]; /* of each matrix */
    const uint8_t **sources;
    const struct place *places;
    uint8_t **targets;
    bool may_wait;
    atomic_bool failed;
};

/* Rows that are read and packed at a time, so that they are still in this core's cache. */
INLINE int piece_rows(struct matrix m) { return imax(1, PIECE_BYTES / panel_bytes(m.type, m.columns)) * PANEL; }

static bool read_piece(struct place place, size_t at, struct iovec into, bool may_wait) {
    if (may_wait) return pread(place.file, into.iov_base, into.iov_len, place.offset + at) == (ssize_t)into.iov_len;
#ifdef RWF_NOWAIT
    return preadv2(place.file, &into, 1, place.offset + at, RWF_NOWAIT) == (ssize_t)into.iov_len;
#else
    return false;
#endif
}

/* A unit is one piece of one expert. */
static void pack_task(const void *argument, int begin, int end) {
    struct packing *job = (struct packing *)argument;
    _Alignas(64) uint8_t buffer[PIECE_BYTES];
    for (int unit = begin, each = job->pieces[0] + job->pieces[1] + job->pieces[2]; unit < end && !job->failed; unit++) {
        int expert = unit / each, piece = unit % each, which = 0;
        size_t before = 0, packed_before = 0;
        for (; piece >= job->pieces[which]; piece -= job->pieces[which++]) {
            struct matrix m = job->matrices[which];
            before += m.rows * (panel_bytes(m.type, m.columns) / PANEL), packed_before += matrix_bytes(m);
        }
        struct matrix m = job->matrices[which];
        int first = piece * piece_rows(m), rows = imin(piece_rows(m), m.rows - first);
        size_t row_bytes = panel_bytes(m.type, m.columns) / PANEL, at = first * row_bytes;
        struct iovec into = {buffer, rows * row_bytes};
        if (job->places && (into.iov_len > PIECE_BYTES || !read_piece(job->places[3 * expert + which], at, into, job->may_wait)))
            job->failed = true;
        else
            pack(m.type, job->places ? buffer : job->sources[expert] + before + at, rows, m.columns,
                 job->targets[expert] + packed_before + at);
    }
}

static bool run_packing(struct team *team, const struct stack *stack, struct packing *job, int count) {
    job->matrices[0] = stack->gate, job->matrices[1] = stack->up, job->matrices[2] = stack->down;
    int units = 0;
    for (int i = 0; i < 3; i++)
        units += count * (job->pieces[i] = ceil_div(job->matrices[i].rows, piece_rows(job->matrices[i])));
    if (team) parallel_for(team, units, 1, pack_task, job);
    else pack_task(job, 0, units);
    return !job->failed;
}

void pack_experts(struct team *team, const struct stack *stack, const uint8_t **sources, uint8_t **targets, int count) {
    run_packing(team, stack, &(struct packing){.sources = sources, .targets = targets}, count);
}

int read_experts(struct team *team, const struct stack *stack, const struct place *places, uint8_t **targets, int count, int may_wait) {
    return run_packing(team, stack, &(struct packing){.places = places, .targets = targets, .may_wait = may_wait}, count);
}
