// Device memory is address space. Pages that nothing writes to take no RAM.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "device.h"

namespace {

// Hosts read back indices and flags, which are small. Copying weights and caches would only fill RAM.
constexpr size_t kLargestWrite = 4 << 20;
// Images and their masks come from pinned memory, and a tower lays out its work by them.
constexpr size_t kLargestUpload = 256 << 20;
constexpr size_t kGranule = 2 << 20;
// A few layers of a model that is meant for many GPUs can outgrow one. Whether a model fits is not judged here.
constexpr size_t kMostGpusWorth = 16;

struct Block {
  size_t bytes;
  cudaMemoryType type;
  // Reserved addresses count only through the handles that are mapped to them.
  bool counts;
};
auto& blocks() { return forever<std::map<const char*, Block>>(); }
size_t used;

bool has_room(size_t bytes) { return bytes <= total_bytes() * kMostGpusWorth - used; }

int allocate(void** pointer, size_t bytes, cudaMemoryType type, bool counts) {
  Turn turn;
  if (counts && !has_room(bytes)) return cudaErrorMemoryAllocation;
  size_t padded = bytes + kGranule;
  void* pages = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return cudaErrorMemoryAllocation;
  size_t gap = -reinterpret_cast<size_t>(pages) % kGranule;
  munmap(pages, gap);
  *pointer = static_cast<char*>(pages) + gap;
  madvise(*pointer, bytes, MADV_NOHUGEPAGE);
  blocks()[static_cast<char*>(*pointer)] = {bytes, type, counts};
  used += counts * bytes;
  return 0;
}

int release(void* pointer) {
  Turn turn;
  auto block = blocks().extract(static_cast<char*>(pointer));
  if (!block) return pointer ? cudaErrorInvalidValue : 0;
  used -= block.mapped().counts * block.mapped().bytes;
  return munmap(pointer, block.mapped().bytes), 0;
}

cudaMemoryType type_of(const void* pointer) {
  Turn turn;
  auto after = blocks().upper_bound(static_cast<const char*>(pointer));
  if (after == blocks().begin()) return cudaMemoryTypeUnregistered;
  auto& [start, block] = *--after;
  return pointer < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
}

}  // namespace

size_t total_bytes() {
  static size_t total = ask("memory");
  return total;
}

size_t free_bytes() { return total_bytes() - std::min(used, total_bytes() / 4 * 3); }

// The runtime

ENTRY cudaError_t cudaMalloc(void** pointer, size_t bytes) { return keep(allocate(pointer, bytes, cudaMemoryTypeDevice, true)); }
ENTRY cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t) { return cudaMalloc(pointer, bytes); }
ENTRY cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return keep(allocate(pointer, bytes, cudaMemoryTypeHost, false)); }
ENTRY cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return cudaMallocHost(pointer, bytes); }
ENTRY cudaError_t cudaFree(void* pointer) { return keep(release(pointer)); }
ENTRY cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
ENTRY cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
ENTRY cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, cudaSuccess; }

ENTRY cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  Turn turn;
  return blocks()[static_cast<char*>(pointer)] = {bytes, cudaMemoryTypeHost, false}, cudaSuccess;
}

ENTRY cudaError_t cudaHostUnregister(void* pointer) {
  Turn turn;
  return keep(blocks().erase(static_cast<char*>(pointer)) ? 0 : cudaErrorHostMemoryNotRegistered);
}

ENTRY cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = free_bytes(), *total = total_bytes(), cudaSuccess;
}

ENTRY cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* all, const void* pointer) {
  *all = {type_of(pointer)};
  if (all->type != cudaMemoryTypeUnregistered) all->devicePointer = const_cast<void*>(pointer);
  if (all->type != cudaMemoryTypeDevice) all->hostPointer = const_cast<void*>(pointer);
  return cudaSuccess;
}

ENTRY cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  size_t largest = type_of(from) == cudaMemoryTypeHost ? kLargestUpload : kLargestWrite;
  if (bytes <= largest || type_of(to) != cudaMemoryTypeDevice) memmove(to, from, bytes);
  return cudaSuccess;
}

ENTRY cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

ENTRY cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  if (bytes <= kLargestWrite) memset(to, byte, bytes);
  return cudaSuccess;
}

ENTRY cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) { return cudaMemset(to, byte, bytes); }

// The driver

ENTRY CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }

ENTRY CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUresult(ask("unmodelled\tcuPointerGetAttribute(%d)", which));
  *static_cast<CUdeviceptr*>(value) = pointer;
  return type_of(reinterpret_cast<void*>(pointer)) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

ENTRY CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *bytes = kGranule, CUDA_SUCCESS;
}

ENTRY CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return CUresult(allocate(reinterpret_cast<void**>(pointer), bytes, cudaMemoryTypeDevice, false));
}

ENTRY CUresult cuMemAddressFree(CUdeviceptr pointer, size_t) { return CUresult(release(reinterpret_cast<void*>(pointer))); }

// A handle is just its size.
ENTRY CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*, unsigned long long) {
  Turn turn;
  if (!has_room(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return used += *handle = bytes, CUDA_SUCCESS;
}

ENTRY CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Turn turn;
  return used -= handle, CUDA_SUCCESS;
}
