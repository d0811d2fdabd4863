// The one GPU, as the runtime, the driver and NVML each describe it.
#include <dlfcn.h>
#include <nvml.h>

#include <cstdio>

#include "device.h"

namespace {

int driver_version() { return ask("driver"); }

// A handle that need only differ from null.
template <class Handle>
Handle the_one() {
  static char object;
  return reinterpret_cast<Handle>(&object);
}

// A name without a version asks for the newest.
void* entry_point(const char* name) {
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* newer = dlsym(self, (name + std::string("_v2")).c_str());
  return newer ? newer : dlsym(self, name);
}

}  // namespace

// The runtime

ENTRY cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
ENTRY cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
ENTRY cudaError_t cudaDriverGetVersion(int* version) { return *version = driver_version(), cudaSuccess; }
ENTRY cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
ENTRY cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = attribute(which), cudaSuccess; }
ENTRY cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }

ENTRY cudaError_t cudaGetDeviceProperties(cudaDeviceProp* all, int) {
  *all = {};
  snprintf(all->name, sizeof all->name, "%s", device_name());
  all->totalGlobalMem = total_bytes();
  all->major = attribute(cudaDevAttrComputeCapabilityMajor);
  all->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  all->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  all->integrated = attribute(cudaDevAttrIntegrated);
  all->warpSize = attribute(cudaDevAttrWarpSize);
  all->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  all->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  all->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  all->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  all->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  all->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  all->reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  all->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  all->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  all->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  all->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  all->textureAlignment = attribute(cudaDevAttrTextureAlignment);
  all->unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
  all->canMapHostMemory = attribute(cudaDevAttrCanMapHostMemory);
  all->cooperativeLaunch = attribute(cudaDevAttrCooperativeLaunch);
  all->clusterLaunch = attribute(cudaDevAttrClusterLaunch);
  for (int axis = 0; axis < 3; axis++) {
    all->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    all->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

ENTRY cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                                   cudaDriverEntryPointQueryResult* result) {
  *found = entry_point(name);
  if (result) *result = *found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

ENTRY cudaError_t cudaGetDriverEntryPoint(const char* name, void** found, unsigned long long flags,
                                          cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, found, CUDART_VERSION, flags, result);
}

// The driver

ENTRY CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t, CUdriverProcAddressQueryResult* result) {
  return CUresult(cudaGetDriverEntryPoint(name, found, 0, reinterpret_cast<cudaDriverEntryPointQueryResult*>(result)));
}

ENTRY CUresult cuDriverGetVersion(int* version) { return *version = driver_version(), CUDA_SUCCESS; }
ENTRY CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
ENTRY CUresult cuDeviceGet(CUdevice* device, int) { return *device = 0, CUDA_SUCCESS; }
ENTRY CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
ENTRY CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext) { return *device = 0, CUDA_SUCCESS; }
ENTRY CUresult cuCtxGetCurrent(CUcontext* context) { return *context = the_one<CUcontext>(), CUDA_SUCCESS; }
ENTRY CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
ENTRY CUresult cuDeviceGetName(char* name, int size, CUdevice) { return snprintf(name, size, "%s", device_name()), CUDA_SUCCESS; }
ENTRY CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return *value = attribute(which), CUDA_SUCCESS; }

ENTRY CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = free_bytes() < total_bytes(), CUDA_SUCCESS;
}

// NVML

ENTRY nvmlReturn_t nvmlDeviceGetCount(unsigned* count) { return *count = 1, NVML_SUCCESS; }
ENTRY nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned, nvmlDevice_t* device) { return *device = the_one<nvmlDevice_t>(), NVML_SUCCESS; }
ENTRY nvmlReturn_t nvmlSystemGetCudaDriverVersion(int* version) { return *version = driver_version(), NVML_SUCCESS; }
ENTRY nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int* version) { return nvmlSystemGetCudaDriverVersion(version); }
ENTRY const char* nvmlErrorString(nvmlReturn_t) { return cudaGetErrorString(cudaErrorNotSupported); }

ENTRY nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char* name, unsigned size) {
  return snprintf(name, size, "%s", device_name()), NVML_SUCCESS;
}

ENTRY nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t, char* uuid, unsigned size) {
  return snprintf(uuid, size, "GPU-00000000-0000-0000-0000-000000000000"), NVML_SUCCESS;
}

ENTRY nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t, int* major, int* minor) {
  *major = attribute(cudaDevAttrComputeCapabilityMajor), *minor = attribute(cudaDevAttrComputeCapabilityMinor);
  return NVML_SUCCESS;
}

ENTRY nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t, nvmlMemory_t* memory) {
  return *memory = {total_bytes(), free_bytes(), total_bytes() - free_bytes()}, NVML_SUCCESS;
}
