/* A stand-in for NVML and for CUDA's driver. It reads driver.txt from its own folder:
 *
 *   STATUS CUDA                      what nvmlInit gives, and the driver's CUDA, such as 13020
 *   MAJOR.MINOR MIB NAME             a line for each GPU, in the order of their buses
 *
 * A CUDA, MAJOR or MIB of 0 is "not supported".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { HANGS = -1, CRASHES = -2, NOT_SUPPORTED = 3, MAX_GPUS = 8 };

typedef struct {
  int major, minor;
  unsigned long long mib;
  char name[96];
} Gpu;

static Gpu gpus[MAX_GPUS];
static int status, cuda, count;

__attribute__((constructor)) static void read_settings(void) {
  Dl_info library;
  char path[4096];
  dladdr(gpus, &library);
  int folder_length = strrchr(library.dli_fname, '/') - library.dli_fname;
  snprintf(path, sizeof path, "%.*s/driver.txt", folder_length, library.dli_fname);
  FILE* file = fopen(path, "r");
  fscanf(file, "%d %d", &status, &cuda);
  for (Gpu* gpu = gpus; count < MAX_GPUS; gpu++, count++) {
    if (fscanf(file, "%d.%d %llu %95[^\n]", &gpu->major, &gpu->minor, &gpu->mib, gpu->name) != 4) break;
  }
  fclose(file);
}

int nvmlInitWithFlags(unsigned flags) {
  if (status == HANGS) pause();
  if (status == CRASHES) raise(SIGKILL);
  return status;
}

int nvmlSystemGetCudaDriverVersion(int* version) {
  *version = cuda;
  return cuda ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetCount_v2(int* number) {
  *number = count;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  *gpu = gpus + index;
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(Gpu* gpu, int* major, int* minor) {
  *major = gpu->major;
  *minor = gpu->minor;
  return gpu->major ? 0 : NOT_SUPPORTED;
}

int nvmlDeviceGetName(Gpu* gpu, char* name, unsigned size) {
  snprintf(name, size, "%s", gpu->name);
  return 0;
}

int nvmlDeviceGetUUID(Gpu* gpu, char* uuid, unsigned size) {
  snprintf(uuid, size, "GPU-%dabc0000-0000-0000-0000-000000000000", (int)(gpu - gpus));
  return 0;
}

int nvmlDeviceGetMemoryInfo(Gpu* gpu, unsigned long long* total) {
  *total = gpu->mib << 20;
  return gpu->mib ? 0 : NOT_SUPPORTED;
}

/* This CUDA holds the GPU on the first bus to be the fastest. */
int cuInit(unsigned flags) { return 0; }

int cuDriverGetVersion(int* version) { return nvmlSystemGetCudaDriverVersion(version); }

int cuDeviceGetCount(int* number) { return nvmlDeviceGetCount_v2(number); }

int cuDeviceGet(int* device, int number) {
  *device = number;
  return 0;
}

int cuDeviceGetUuid(unsigned char* uuid, int device) {
  uuid[0] = device << 4 | 0xa;
  uuid[1] = 0xbc;
  return 0;
}
