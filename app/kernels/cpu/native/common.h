/* Macros and small helpers. Every other file includes this one first. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop

/* Kernels are written once, with the tensor type or a tile's shape as an argument.
   Inlined where that argument is a constant, each becomes a loop of its own. */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

INLINE int imin(int a, int b) { return a < b ? a : b; }
INLINE int imax(int a, int b) { return a > b ? a : b; }
INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE float *row_of(struct value value, int row) { return value.data + row * value.stride; }

struct named_kernel { const char *name; kernel run; };
extern const struct named_kernel avx512vbmi_kernels[], avx512_kernels[], avx2_kernels[];
extern const struct named_kernel neon_kernels[], portable_kernels[];
