/* The tensor types, and how their weights lie in memory.

   A panel is PANEL rows, interleaved field by field: a field at byte `offset` of a block in the
   file is at `offset * PANEL` here, once for each row. One vector load therefore fetches the same
   field of neighbouring rows, each lane works on a row of its own, and no sum crosses lanes.
   That is why a token's result does not depend on the tokens beside it. */
#pragma once

#include "common.h"

struct format {
    int columns, bytes; /* of a block */
    int head, tail;     /* bytes of 16-bit (or one 8-bit) fields; between them lie 32-bit words */
    int bits;           /* of a decoded code: 8 is signed, fewer are unsigned, 0 is a float type */
    int run;            /* columns that share a scale */
};

static const struct format FORMATS[] = {
    [F32] = {1, 4, 0, 0, 0, 0},
    [F16] = {1, 2, 2, 0, 0, 0},
    [BF16] = {1, 2, 2, 0, 0, 0},
    [Q8_0] = {32, 34, 2, 0, 8, 32},
    [Q4_0] = {32, 18, 2, 0, 4, 32},
    [Q4_1] = {32, 20, 4, 0, 4, 32},
    [Q5_0] = {32, 22, 2, 0, 5, 32},
    [Q5_1] = {32, 24, 4, 0, 5, 32},
    [Q2_K] = {256, 84, 0, 4, 2, 16},
    [Q3_K] = {256, 110, 0, 2, 3, 16},
    [Q4_K] = {256, 144, 4, 0, 4, 32},
    [Q5_K] = {256, 176, 4, 0, 5, 32},
    [Q6_K] = {256, 210, 0, 2, 6, 16},
    [IQ4_NL] = {32, 18, 2, 0, 8, 32},
    [IQ4_XS] = {256, 136, 4, 0, 8, 32},
    [MXFP4] = {32, 17, 1, 0, 5, 32},
};

#define FLOAT_TYPES(X) X(F32) X(F16) X(BF16)
#define QUANTIZED_TYPES(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ4_NL) X(IQ4_XS) X(MXFP4)

INLINE bool is_quantized(enum type type) { return FORMATS[type].bits != 0; }

INLINE size_t panel_bytes(enum type type, int columns) {
    return (size_t)(columns / FORMATS[type].columns) * FORMATS[type].bytes * PANEL;
}

INLINE size_t matrix_bytes(struct matrix matrix) {
    return ceil_div(matrix.rows, PANEL) * panel_bytes(matrix.type, matrix.columns);
}
