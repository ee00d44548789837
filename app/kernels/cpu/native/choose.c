/* Runtime dispatch: finds the kernels that this processor can run. */
#include "common.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(__aarch64__) && defined(__APPLE__)
static bool has_dot_product(void) { return true; }
#elif defined(__aarch64__)
static bool has_dot_product(void) { return false; }
#endif

static const struct named_kernel *kernels_for(const char *instructions) {
#if defined(__x86_64__)
    bool has_avx512 = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw")
                   && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (!strcmp(instructions, "avx512vbmi") && has_avx512 && __builtin_cpu_supports("avx512vbmi"))
        return avx512vbmi_kernels;
    if (!strcmp(instructions, "avx512") && has_avx512) return avx512_kernels;
    if (!strcmp(instructions, "avx2") && __builtin_cpu_supports("avx2")
        && __builtin_cpu_supports("fma")) /* every such processor has F16C too */
        return avx2_kernels;
#elif defined(__aarch64__)
    if (!strcmp(instructions, "neon") && has_dot_product()) return neon_kernels;
#endif
    return strcmp(instructions, "portable") ? NULL : portable_kernels;
}

kernel find_kernel(const char *instructions, const char *operation) {
    const struct named_kernel *entry = kernels_for(instructions);
    if (!entry) return NULL;
    while (entry->name && strcmp(entry->name, operation)) entry++;
    return !entry->run && !strncmp(instructions, "avx512", 6) ? find_kernel("avx2", operation) : entry->run;
}
