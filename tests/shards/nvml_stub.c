// A stand-in for libnvidia-ml.so.1. With OLD_DRIVER it lacks the symbols of recent drivers.
#include <stdio.h>
#include <string.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15 };

// As `Card` in nvml_stub.py. A negative number is a field that the card does not support.
typedef struct {
    char uuid[48], pci_bus_id[32], name[64];
    long long percent, memory_free, memory_total, temperature, milliwatts, limit, reasons, lost;
} Card;

Card cards[8];
int users, init_error;

int nvmlInitWithFlags(unsigned flags) { return init_error ? init_error : (users++, SUCCESS); }
int nvmlShutdown(void) { return users ? (users--, SUCCESS) : UNINITIALIZED; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return snprintf(out, size, "580.65") < 0; }
int nvmlDeviceGetName(Card *c, char *out, unsigned size) { return snprintf(out, size, "%s", c->name) < 0; }

#define FIND(field) \
    for (Card *c = cards; c < cards + 8; c++) \
        if (*c->field && !strcmp(c->field, wanted)) return *out = c, SUCCESS; \
    return NOT_FOUND

int nvmlDeviceGetHandleByUUID(const char *wanted, Card **out) { FIND(uuid); }
int nvmlDeviceGetHandleByPciBusId_v2(const char *wanted, Card **out) { FIND(pci_bus_id); }

#define GIVE(place, field) \
    return !users ? UNINITIALIZED : c->lost ? GPU_IS_LOST : c->field < 0 ? NOT_SUPPORTED \
                                  : (place = c->field, SUCCESS)

int nvmlDeviceGetUtilizationRates(Card *c, unsigned *out) { GIVE(out[0], percent); }
int nvmlDeviceGetPowerUsage(Card *c, unsigned *out) { GIVE(*out, milliwatts); }
int nvmlDeviceGetEnforcedPowerLimit(Card *c, unsigned *out) { GIVE(*out, limit); }

int nvmlDeviceGetMemoryInfo(Card *c, long long *out) {
    out[0] = c->memory_total, out[2] = c->memory_total - c->memory_free;
    GIVE(out[1], memory_free);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Card *c, unsigned sensor, unsigned *out) { GIVE(*out, temperature); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *c, long long *out) { GIVE(*out, reasons); }
#else
int nvmlDeviceGetTemperatureV(Card *c, int *out) { GIVE(out[2], temperature); }
int nvmlDeviceGetCurrentClocksEventReasons(Card *c, long long *out) { GIVE(*out, reasons); }
#endif
