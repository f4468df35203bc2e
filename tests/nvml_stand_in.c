/* A stand-in for libnvidia-ml.so.1, with the signatures and return codes of NVML's header.

Every call answers from the file that NVML_STAND_IN names, which nvml_stand_in.py writes: lines of
"HANDLE.KEY=VALUE". A value "!N" is the error N, "hang" never returns, and a missing key is
NOT_SUPPORTED. Handle 0 is the system. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, TIMEOUT = 10,
       LIBRARY_NOT_FOUND = 12, ARGUMENT_VERSION_MISMATCH = 25 };
typedef uintptr_t handle;
typedef unsigned long long u64;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char text[32]; } pci;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } process;
typedef struct { handle device; u64 type, data; unsigned gpu_instance, compute_instance; } event;
typedef struct { unsigned delivered; } event_set;

static int users;
static __thread char value[4096];

static int look_up(handle device, const char *key) {
    const char *path = getenv("NVML_STAND_IN");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return LIBRARY_NOT_FOUND;
    char prefix[64], line[sizeof value];
    int length = sprintf(prefix, "%lu.%s=", (unsigned long)device, key), status = NOT_SUPPORTED;
    while (status && fgets(line, sizeof line, file))
        if (!strncmp(line, prefix, length)) {
            line[strcspn(line, "\n")] = 0;
            strcpy(value, line + length);
            status = OK;
        }
    fclose(file);
    while (!status && !strcmp(value, "hang")) pause();
    return status || value[0] != '!' ? status : atoi(value + 1);
}

#define ASK(device, key) do { \
    int status = users ? look_up(device, key) : UNINITIALIZED; if (status) return status; } while (0)
#define NUMBER(name, key, type) \
    int name(handle device, type *out) { ASK(device, key); *out = strtoull(value, 0, 10); return OK; }
#define PAIR(name, key) int name(handle device, unsigned *first, unsigned *second) { \
    ASK(device, key); sscanf(value, "%u %u", first, second); return OK; }

static int text(handle device, const char *key, char *out, unsigned size) {
    ASK(device, key);
    if (strlen(value) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, value);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { int status = look_up(0, "init"); users += !status; return status; }
int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
int nvmlInit(void) { return nvmlInitWithFlags(0); }
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int status) { return status == 16 ? "GPU requires reset" : "Unknown Error"; }

int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(int *out) { ASK(0, "cuda"); *out = atoi(value); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { ASK(0, "count"); *out = atoi(value); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) {
    int status = users ? look_up(index + 1, "open") : UNINITIALIZED;
    if (!status) *out = index + 1;
    return status == NOT_SUPPORTED ? INVALID_ARGUMENT : status;
}

int nvmlDeviceGetMigDeviceHandleByIndex(handle device, unsigned index, handle *out) {
    char key[32];
    sprintf(key, "instance%u", index);
    ASK(device, key);
    *out = atoi(value);
    return OK;
}

int nvmlDeviceGetName(handle device, char *out, unsigned size) { return text(device, "name", out, size); }
int nvmlDeviceGetUUID(handle device, char *out, unsigned size) { return text(device, "uuid", out, size); }
NUMBER(nvmlDeviceGetComputeMode, "compute_mode", unsigned)
NUMBER(nvmlDeviceGetDisplayActive, "display", unsigned)
NUMBER(nvmlDeviceGetMaxMigDeviceCount, "mig_slots", unsigned)
NUMBER(nvmlDeviceGetCurrentClocksThrottleReasons, "throttle", u64)
NUMBER(nvmlDeviceGetUtilizationRates, "busy", unsigned)
PAIR(nvmlDeviceGetCudaComputeCapability, "capability")
PAIR(nvmlDeviceGetMigMode, "mig")
PAIR(nvmlDeviceGetDriverModel, "driver_model")

int nvmlDeviceGetTemperature(handle device, unsigned sensor, unsigned *out) {
    ASK(device, "celsius");
    *out = atoi(value);
    return OK;
}

int nvmlDeviceGetTotalEccErrors(handle device, unsigned type, unsigned counter, u64 *out) {
    ASK(device, "ecc");
    *out = type == 1 ? atoi(value) : 0;
    return OK;
}

int nvmlDeviceGetPciInfo_v3(handle device, pci *out) {
    ASK(device, "bus");
    *out = (pci){.bus = atoi(value)};
    sprintf(out->text, "00000000:%02X:00.0", out->bus);
    return OK;
}

static int memory(handle device, memory_v2 *out) {
    ASK(device, "memory");
    sscanf(value, "%llu %llu %llu", &out->total, &out->reserved, &out->used);
    out->free = out->total - out->reserved - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo(handle device, memory_v1 *out) {
    memory_v2 all;
    int status = memory(device, &all);
    if (!status) *out = (memory_v1){all.total, all.free, all.used + all.reserved};
    return status;
}

static int processes(handle device, const char *key, unsigned *count, process *out) {
    ASK(device, key);
    unsigned room = *count;
    process next = {.gpu_instance = -1, .compute_instance = -1};
    int length;
    *count = 0;
    for (char *at = value; sscanf(at, "%u %llu%n", &next.pid, &next.used, &length) == 2; at += length)
        if ((*count)++ < room) out[*count - 1] = next;
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

#define PROCESSES(name, key) \
    int name(handle device, unsigned *count, process *out) { return processes(device, key, count, out); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v2, "computing")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v2, "drawing")

#ifndef BEFORE_510
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, "computing")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, "drawing")

int nvmlDeviceGetMemoryInfo_v2(handle device, memory_v2 *out) {
    return out->version == (sizeof *out | 2 << 24) ? memory(device, out) : ARGUMENT_VERSION_MISMATCH;
}
#endif

int nvmlEventSetCreate(event_set **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlEventSetFree(event_set *set) { free(set); return OK; }

/* Events from before the registration are not delivered. */
int nvmlDeviceRegisterEvents(handle device, u64 types, event_set *set) {
    ASK(device, "events");
    ASK(0, "xids");
    set->delivered = atoi(value);
    return OK;
}

int nvmlEventSetWait_v2(event_set *set, event *out, unsigned timeout_ms) {
    char key[32];
    sprintf(key, "xid%u", set->delivered);
    if (look_up(0, key)) return usleep(1000 * timeout_ms), TIMEOUT;
    *out = (event){.type = 8, .gpu_instance = -1, .compute_instance = -1};
    sscanf(value, "%lu %llu", &out->device, &out->data);
    set->delivered++;
    return OK;
}
