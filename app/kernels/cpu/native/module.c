/* The library is a Python module only so that pip builds and ships it:
   Python calls it through cffi, which releases the GIL. */
#define Py_LIMITED_API 0x030b0000
#include <Python.h>

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native"};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
