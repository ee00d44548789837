/* The library's front door. It is a Python module only so that pip builds and ships it:
   Python calls it through cffi, which releases the GIL. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include "common.h"

static const struct named_kernel *kernels_for(const char *instructions) {
#if defined(__x86_64__)
    if (!strcmp(instructions, "avx2") && __builtin_cpu_supports("avx2")
        && __builtin_cpu_supports("fma")) /* every such processor has F16C too */
        return avx2_kernels;
#endif
    return strcmp(instructions, "portable") ? NULL : portable_kernels;
}

kernel find_kernel(const char *instructions, const char *operation) {
    const struct named_kernel *entry = kernels_for(instructions);
    while (entry && entry->name && strcmp(entry->name, operation)) entry++;
    return entry ? entry->run : NULL;
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native"};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
