/* Stands in for libnvidia-ml.so.1 under the real nvidia-ml-py. Each call reads the file $NVML_STAND_IN,
   which has a line for each device: PARENT BUS MIG PROCESSES UUID MODEL. Cards come first, with a PARENT of
   -1. A BUS of -1 is a card that may not be opened, and PROCESSES of -1 one that does not tell them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9 };
typedef struct { int parent, bus, mig, processes; char uuid[80], model[80]; } Line;

/* A handle is a line's number, from 1. Past the end, `parent` is -2. */
static Line line(long handle) {
  Line l = {-2};
  FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
  while (file && handle--)
    if (fscanf(file, "%d %d %d %d %79s %79[^\n]", &l.parent, &l.bus, &l.mig, &l.processes, l.uuid, l.model) != 6)
      l.parent = -2;
  if (file) fclose(file);
  return l;
}

int nvmlInitWithFlags(unsigned flags) { return line(1).parent == -2 ? NO_DRIVER : OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
  for (*count = 0; line(*count + 1).parent == -1;) ++*count;
  return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
  return line(*handle = index + 1).bus < 0 ? NO_PERMISSION : OK;
}
int nvmlDeviceGetUUID(long handle, char *out, unsigned size) { strcpy(out, line(handle).uuid); return OK; }
int nvmlDeviceGetName(long handle, char *out, unsigned size) { strcpy(out, line(handle).model); return OK; }
int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *total) { *total = 16ULL << 30; return OK; }
int nvmlDeviceGetPciInfo_v3(long handle, struct { char id[16]; unsigned domain, bus; } *pci) {
  pci->bus = line(handle).bus;
  return OK;
}
int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *pending) {
  return (*now = *pending = line(handle).mig) ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return OK; }
/* An instance's BUS is its place on its card. */
int nvmlDeviceGetMigDeviceHandleByIndex(long card, unsigned index, long *handle) {
  for (*handle = 1; line(*handle).parent != -2; ++*handle)
    if (line(*handle).parent == card - 1 && line(*handle).bus == (int)index) return OK;
  return NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(long handle, unsigned *id) { *id = line(handle).bus; return OK; }
int nvmlDeviceGetComputeInstanceId(long handle, unsigned *id) { *id = 0; return OK; }
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, void *processes) {
  int room = *count, running = line(handle).processes;
  if (running < 0) return NO_PERMISSION;
  *count = running;
  return running > room ? TOO_SMALL : OK;
}
