/* Four pretend GPUs behind NVML's C interface. GPU 1 supports no power query. */
#include <stdio.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };
typedef struct { int index; unsigned long long energy_reads; } Gpu;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
static Gpu gpus[4] = {{0}, {1}, {2}, {3}};

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 4; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return SUCCESS; }
int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) { snprintf(text, size, "GPU-%d0ab", gpu->index); return SUCCESS; }
int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, gpu->index == 1 ? "\xf8\x95" : "NVIDIA L4");
    return SUCCESS;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *percent) { percent->gpu = 90 + gpu->index; return SUCCESS; }
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, Memory *bytes) { bytes->total = 24ULL << 30; bytes->used = 5ULL << 30; return SUCCESS; }
int nvmlDeviceGetPowerUsage(Gpu *gpu, unsigned *milliwatts) {
    *milliwatts = 71500;
    return gpu->index == 1 ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetTotalEnergyConsumption(Gpu *gpu, unsigned long long *millijoules) {
    *millijoules = 900000000 + 143000 * gpu->energy_reads++;
    return SUCCESS;
}
int nvmlDeviceGetTemperature(Gpu *gpu, unsigned sensor, unsigned *celsius) { *celsius = 64; return SUCCESS; }
