/* The tensor types, and the memory layout of their weights.

   A panel is PANEL rows, interleaved field by field: a field at byte `offset` of a block in the
   file is at `offset * PANEL` here, once for each row. One vector load therefore fetches the same
   field of neighbouring rows, each lane works on a row of its own, and no sum crosses lanes. That
   is why a token's result does not depend on the rest of the batch. In some types the bits within a
   word move too (see `regroup` in pack.c). A panel takes as many bytes as its rows did. */
#pragma once

#include "common.h"

/* A quantized weight is scale * (code - zero) - min, with a scale and a min for each run. */
struct format {
    int columns, bytes; /* of a block */
    int head, tail;     /* bytes of 16-bit (or one 8-bit) fields; between them lie 32-bit words */
    int bits;           /* of a code: 8 is signed, fewer are unsigned, 0 is a float type */
    int run;            /* columns that share a scale */
    int zero;           /* the code that stands for 0 */
    bool has_min;
    int entries, entry_columns; /* of the codebook, if a block holds indices into one */
};

static const struct format FORMATS[] = {
    [F32] = {1, 4, 0, 0},
    [F16] = {1, 2, 2, 0},
    [BF16] = {1, 2, 2, 0},
    [F8_E4M3] = {1, 1, 1, 0},
    [Q8_0] = {32, 34, 2, 0, .bits = 8, .run = 32},
    [Q4_0] = {32, 18, 2, 0, .bits = 4, .run = 32, .zero = 8},
    [Q4_1] = {32, 20, 4, 0, .bits = 4, .run = 32, .has_min = true},
    [Q5_0] = {32, 22, 2, 0, .bits = 5, .run = 32, .zero = 16},
    [Q5_1] = {32, 24, 4, 0, .bits = 5, .run = 32, .has_min = true},
    [Q2_K] = {256, 84, 0, 4, .bits = 2, .run = 16, .has_min = true},
    [Q3_K] = {256, 110, 0, 2, .bits = 3, .run = 16, .zero = 4},
    [Q4_K] = {256, 144, 4, 0, .bits = 4, .run = 32, .has_min = true},
    [Q5_K] = {256, 176, 4, 0, .bits = 5, .run = 32, .has_min = true},
    [Q6_K] = {256, 210, 0, 2, .bits = 6, .run = 16, .zero = 32},
    [IQ4_NL] = {32, 18, 2, 0, .bits = 8, .run = 32},
    [IQ4_XS] = {256, 136, 4, 0, .bits = 8, .run = 32},
    [MXFP4] = {32, 17, 1, 0, .bits = 5, .run = 32, .zero = 12},
    [NVFP4] = {64, 36, 0, 0, .bits = 5, .run = 16, .zero = 12},
    [Q1_0] = {128, 18, 2, 0, .bits = 2, .run = 32, .zero = 1},
    [Q2_0] = {64, 18, 2, 0, .bits = 2, .run = 32, .zero = 1},
    [TQ1_0] = {256, 54, 0, 2, .bits = 2, .run = 32, .zero = 1},
    [TQ2_0] = {256, 66, 0, 2, .bits = 2, .run = 32, .zero = 1},
    [IQ1_S] = {256, 50, 2, 0, .bits = 5, .run = 32, .zero = 9, .entries = 2048, 8},
    [IQ1_M] = {256, 56, 0, 0, .bits = 5, .run = 16, .zero = 9, .entries = 2048, 8},
    [IQ2_XXS] = {256, 66, 2, 0, .bits = 7, .run = 32, .zero = 43, .entries = 256, 8},
    [IQ2_XS] = {256, 74, 2, 0, .bits = 7, .run = 16, .zero = 43, .entries = 512, 8},
    [IQ2_S] = {256, 82, 2, 0, .bits = 7, .run = 16, .zero = 43, .entries = 1024, 8},
    [IQ3_XXS] = {256, 98, 2, 0, .bits = 6, .run = 32, .zero = 31, .entries = 256, 4},
    [IQ3_S] = {256, 110, 2, 0, .bits = 5, .run = 32, .zero = 15, .entries = 512, 4},
};

#define FLOAT_TYPES(X) X(F32) X(F16) X(BF16) X(F8_E4M3)
#define QUANTIZED_TYPES(X) \
    X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ4_NL) X(IQ4_XS) X(MXFP4) X(NVFP4) X(Q1_0) X(Q2_0) X(TQ1_0) X(TQ2_0) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S)

/* The entries of an IQ type's codebook. Each column of an entry holds its level: the rank of its
   value among all the values in the codebook. */
enum { MAX_ENTRIES = 2048 };
struct codebook {
    _Alignas(64) uint32_t words[MAX_ENTRIES]; /* column c is nibble c / 4 of byte c % 4 */
    uint8_t halves[2][MAX_ENTRIES];           /* each half of the columns, packed into a byte */
};
extern struct codebook codebooks[];
INLINE struct codebook *codebook_of(enum type type) { return &codebooks[type - IQ1_S]; }

INLINE bool is_quantized(enum type type) { return FORMATS[type].bits != 0; }

INLINE size_t panel_bytes(enum type type, int columns) {
    return (size_t)(columns / FORMATS[type].columns) * FORMATS[type].bytes * PANEL;
}

/* Does what `pack` does, with the instruction set whose vectors have this many lanes. */
void pack_with(int lanes, enum type type, const uint8_t *source, int rows, int columns, uint8_t *panels);

INLINE size_t matrix_bytes(struct matrix matrix) {
    return ceil_div(matrix.rows, PANEL) * panel_bytes(matrix.type, matrix.columns);
}
