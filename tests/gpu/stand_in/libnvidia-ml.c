/* A stand-in for NVML. The file `nvml` in the stand-in's folder holds: throttle reasons, processes, utilisation. */
#include <stdio.h>
#include <stdlib.h>

static unsigned reading(int which) {
    char path[4096];
    unsigned values[3] = {0, 1, 0};
    snprintf(path, sizeof path, "%s/nvml", getenv("CUDA_STAND_IN_FOLDER"));
    FILE *file = fopen(path, "r");
    if (file && (fscanf(file, "%u %u %u", values, values + 1, values + 2), 1)) fclose(file);
    return values[which];
}

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { return *device = (void *)1, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *reasons) { return *reasons = reading(0), 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, void *room) { return *count = reading(1), 7; }
int nvmlDeviceGetUtilizationRates(void *device, unsigned *rates) { return rates[0] = reading(2), 0; }
int nvmlDeviceGetTemperature(void *device, int sensor, unsigned *celsius) { return *celsius = 61, sensor; }
int nvmlDeviceGetClockInfo(void *device, int kind, unsigned *mhz) { return *mhz = kind == 1 ? 1530 : kind == 2 ? 877 : 0, 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned room) { return snprintf(text, room, "570.1"), 0; }
