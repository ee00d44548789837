/* The kernels for x86-64 processors with AVX-512 VNNI. */
#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#endif

#define KERNELS avx512_kernels
#include "avx512.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
