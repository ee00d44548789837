/* The kernels for AVX-512 VBMI (Ice Lake, Zen 4 and later), which dequantizes IQ types faster. */
#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")
#endif

#define HAS_VBMI
#define KERNELS avx512vbmi_kernels
#include "avx512.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
