// Calls that have nothing to do on a GPU whose work is always finished. Their arguments do not matter, so this file
// does without the headers that declare them.
#include <cstdlib>
#include <cstring>

#define ENTRY extern "C" [[gnu::visibility("default")]]
#define SUCCEEDS(name) ENTRY int name() { return 0; }
#define MAKES_HANDLE(name) ENTRY int name(void** handle) { return *handle = malloc(1), 0; }
#define GIVES(name, value) ENTRY int name(void*, int* found) { return *found = value, 0; }

SUCCEEDS(__cudaRegisterFatBinaryEnd) SUCCEEDS(__cudaUnregisterFatBinary) SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuLogsRegisterCallback) SUCCEEDS(cuLogsUnregisterCallback)
SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInitWithFlags) SUCCEEDS(nvmlShutdown)

MAKES_HANDLE(cudaStreamCreate) MAKES_HANDLE(cudaStreamCreateWithFlags) MAKES_HANDLE(cudaStreamCreateWithPriority)
SUCCEEDS(cudaStreamSynchronize) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaStreamDestroy)
MAKES_HANDLE(cudaEventCreate) MAKES_HANDLE(cudaEventCreateWithFlags) SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaEventQuery)

MAKES_HANDLE(cudaGraphInstantiate) MAKES_HANDLE(cudaGraphInstantiateWithFlags) SUCCEEDS(cudaGraphLaunch)
SUCCEEDS(cudaGraphDestroy) SUCCEEDS(cudaGraphExecDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuLibraryUnload) SUCCEEDS(cudaLibraryUnload)
SUCCEEDS(cuTensorMapEncodeTiled) SUCCEEDS(cuTensorMapEncodeIm2col)

// cuBLAS holds its own kernels and reaches the driver through private tables, so it is replaced whole.
MAKES_HANDLE(cublasCreate_v2) MAKES_HANDLE(cublasLtCreate) MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate) MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode) SUCCEEDS(cublasSetPointerMode_v2) SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasGemmEx) SUCCEEDS(cublasGemmStridedBatchedEx) SUCCEEDS(cublasSgemm_v2) SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched) SUCCEEDS(cublasSgemv_v2) SUCCEEDS(cublasLtMatmul)
GIVES(cublasGetMathMode, 0) GIVES(cublasGetPointerMode_v2, 0)

ENTRY int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* results, int* count) {
  constexpr size_t kResultBytes = 96;
  return memset(results, 0, kResultBytes), *count = 1, 0;
}

// The major version, and 0 for the minor one and the patch level.
ENTRY int cublasLtGetProperty(int which, int* value) { return *value = which ? 0 : 13, 0; }

// NCCL has nothing to do with one GPU, but torch asks whether it is new enough.
ENTRY int ncclGetVersion(int* version) { return *version = 22900, 0; }

// Confidential computing is off, which NVML says as "not supported".
ENTRY int nvmlSystemGetConfComputeSettings() { return 3; }
ENTRY int nvmlSystemGetConfComputeState() { return 3; }
