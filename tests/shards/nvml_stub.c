// A stand-in for libnvidia-ml.so.1. With OLD_DRIVER it lacks the symbols of recent drivers.
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15 };

// As `Gpu` in nvml_stub.py. A negative number is a field that the GPU does not support.
typedef struct {
    char uuid[48], pci_bus_id[32], name[64];
    long long percent, memory_free, memory_total, temperature, milliwatts, limit, reasons, lost;
    long long major, minor;
} Gpu;

Gpu gpus[8];
int users, init_error, cuda_version = 13000;
char driver[16] = "580.65";

int nvmlInitWithFlags(unsigned flags) { return init_error ? init_error : (users++, SUCCESS); }
int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
int nvmlSystemGetDriverVersion(char *out, unsigned n) { return snprintf(out, n, "%s", driver) < 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return *out = cuda_version, SUCCESS; }
int nvmlDeviceGetName(Gpu *g, char *out, unsigned n) { return snprintf(out, n, "%s", g->name) < 0; }

int nvmlDeviceGetIndex(Gpu *g, unsigned *out) { return *out = g - gpus, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **out) { return *out = gpus + index, SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    for (*out = 0; *out < 8 && *gpus[*out].uuid;) ++*out;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Gpu *g, int *major, int *minor) {
    return *major = g->major, *minor = g->minor, SUCCESS;
}

#define FIND(field) \
    for (Gpu *g = gpus; g < gpus + 8; g++) \
        if (*g->field && !strcmp(g->field, wanted)) return *out = g, SUCCESS; \
    return NOT_FOUND

int nvmlDeviceGetHandleByUUID(const char *wanted, Gpu **out) { FIND(uuid); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *wanted, Gpu **out) { FIND(pci_bus_id); }

#define GIVE(place, field) \
    return !users ? UNINITIALIZED : g->lost ? GPU_IS_LOST : g->field < 0 ? NOT_SUPPORTED \
                                  : (place = g->field, SUCCESS)

int nvmlDeviceGetUtilizationRates(Gpu *g, unsigned *out) { GIVE(out[0], percent); }
int nvmlDeviceGetPowerUsage(Gpu *g, unsigned *out) { GIVE(*out, milliwatts); }
int nvmlDeviceGetEnforcedPowerLimit(Gpu *g, unsigned *out) { GIVE(*out, limit); }

int nvmlDeviceGetMemoryInfo(Gpu *g, long long *out) {
    out[0] = g->memory_total, out[2] = g->memory_total - g->memory_free;
    GIVE(out[1], memory_free);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Gpu *g, unsigned sensor, unsigned *out) { GIVE(*out, temperature); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Gpu *g, long long *out) { GIVE(*out, reasons); }
#else
int nvmlDeviceGetTemperatureV(Gpu *g, int *out) { GIVE(out[2], temperature); }
int nvmlDeviceGetCurrentClocksEventReasons(Gpu *g, long long *out) { GIVE(*out, reasons); }
#endif
