// Loading and launching kernels. None runs, but each is refused where the driver would refuse it.
#include <elf.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "device.h"

namespace {

constexpr unsigned kWrapperMagic = 0x466243b1, kFatbinMagic = 0xba55ed50;
constexpr int kDefaultSharedBytes = 48 << 10;

struct Wrapper {
  unsigned magic, version;
  const void* fatbin;
};

// Where device code lies: a container in a library, or a file of its own.
struct Module {
  std::string path;
  size_t offset = 0;
  const void* in_library = nullptr;
};

struct Kernel {
  Module* module;
  std::string name;
  size_t allowed_shared_bytes = kDefaultSharedBytes;
  std::optional<int> status;
  bool launched = false;
};

// By a host function's address, or by the kernel's own, which serves as its handle.
auto& kernels() { return forever<std::unordered_map<const void*, Kernel*>>(); }

Kernel* make_kernel(void* module, const char* name) {
  Turn turn;
  auto* kernel = new Kernel{static_cast<Module*>(module), name};
  return kernels()[kernel] = kernel;
}

int locate(dl_phdr_info* library, size_t, void* wanted) {
  auto* module = static_cast<Module*>(wanted);
  size_t address = reinterpret_cast<size_t>(module->in_library) - library->dlpi_addr;
  for (auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
    if (part->p_type == PT_LOAD && address - part->p_vaddr < part->p_filesz) {
      *module = {library->dlpi_name, address - part->p_vaddr + part->p_offset};
      return 1;
    }
  }
  return 0;
}

int ask_about(const char* question, Kernel* kernel, size_t shared_bytes = 0) {
  Module* module = kernel->module;
  if (module->in_library) dl_iterate_phdr(locate, module);
  return ask("%s\t%s\t%zu\t%s\t%zu", question, module->path.c_str(), module->offset, kernel->name.c_str(), shared_bytes);
}

// As with lazy loading, any first use of a kernel loads it.
template <class Use>
int with_kernel(const void* handle, Use use) {
  Turn turn;
  auto found = kernels().find(handle);
  if (found == kernels().end()) return cudaErrorInvalidDeviceFunction;
  Kernel* kernel = found->second;
  if (!kernel->status) kernel->status = ask_about("load", kernel);
  return use(kernel);
}

int load(const void* handle) {
  return with_kernel(handle, [](Kernel* kernel) { return *kernel->status; });
}

int launch(const void* handle, size_t shared_bytes) {
  return with_kernel(handle, [=](Kernel* kernel) {
    if (!std::exchange(kernel->launched, true)) ask_about("launch", kernel);
    if (*kernel->status || shared_bytes <= kernel->allowed_shared_bytes) return *kernel->status;
    return ask_about("overdraw", kernel, shared_bytes);
  });
}

int set_attribute(const void* handle, int which, size_t value) {
  // Triton tries an attribute of newer drivers first, and falls back when it is refused.
  if (which >= CU_FUNC_ATTRIBUTE_MAX) return cudaErrorInvalidValue;
  return with_kernel(handle, [=](Kernel* kernel) {
    if (*kernel->status || which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return *kernel->status;
    int status = value > kDefaultSharedBytes ? ask_about("allow", kernel, value) : 0;
    if (!status) kernel->allowed_shared_bytes = std::max<size_t>(value, kDefaultSharedBytes);
    return status;
  });
}

size_t image_bytes(const void* image) {
  if (*static_cast<const unsigned*>(image) == kFatbinMagic) return 16 + static_cast<const size_t*>(image)[1];
  if (memcmp(image, ELFMAG, SELFMAG)) return strlen(static_cast<const char*>(image));
  auto* elf = static_cast<const Elf64_Ehdr*>(image);
  return std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize, elf->e_phoff + elf->e_phnum * elf->e_phentsize);
}

// What a run-time compiler has made exists only in memory, so it is saved beside the socket.
int load_image(void* module, const void* image) {
  if (auto* wrapper = static_cast<const Wrapper*>(image); wrapper->magic == kWrapperMagic) image = wrapper->fatbin;
  std::string path = getenv("KILN_DEVICE_SOCKET") + std::string("-XXXXXX");
  int file = mkstemp(path.data());
  bool saved = write(file, image, image_bytes(image)) == ssize_t(image_bytes(image));
  close(file);
  *static_cast<Module**>(module) = new Module{path};
  return saved ? 0 : cudaErrorOperatingSystem;
}

int load_file(void* module, const char* path) {
  *static_cast<Module**>(module) = new Module{path};
  return access(path, R_OK) ? cudaErrorFileNotFound : 0;
}

int get_kernel(void* handle, void* module, const char* name) {
  return load(*static_cast<Kernel**>(handle) = make_kernel(module, name));
}

int one_block(int* blocks, const void* handle) { return *blocks = 1, load(handle); }

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};
thread_local std::vector<Configuration> pushed;

}  // namespace

// What nvcc's host code calls

ENTRY void* __cudaRegisterFatBinary(Wrapper* wrapper) { return new Module{"", 0, wrapper->fatbin}; }

ENTRY void __cudaRegisterFunction(void* module, const void* function, char*, const char* name) {
  Turn turn;
  kernels().try_emplace(function, make_kernel(module, name));
}

ENTRY int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  return pushed.push_back({grid, block, shared_bytes, stream}), 0;
}

ENTRY int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  const Configuration& last = pushed.back();
  *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
  return pushed.pop_back(), 0;
}

ENTRY int __cudaGetKernel(const void** handle, const void* function) { return *handle = function, 0; }
ENTRY int __cudaLaunchKernel(const void* handle, dim3, dim3, void**, size_t shared) { return keep(launch(handle, shared)); }

// The runtime

ENTRY cudaError_t cudaLaunchKernel(const void* handle, dim3, dim3, void**, size_t shared, cudaStream_t) {
  return keep(launch(handle, shared));
}

ENTRY cudaError_t cudaLaunchCooperativeKernel(const void* handle, dim3, dim3, void**, size_t shared, cudaStream_t) {
  return keep(launch(handle, shared));
}

ENTRY cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* handle, void**) {
  return keep(launch(handle, config->dynamicSmemBytes));
}

ENTRY cudaError_t cudaFuncSetAttribute(const void* handle, cudaFuncAttribute which, int value) {
  return keep(set_attribute(handle, which, value));
}

ENTRY cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t handle, cudaFuncAttribute which, int value, int) {
  return cudaFuncSetAttribute(handle, which, value);
}

ENTRY cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* all, const void* handle) {
  *all = {};
  all->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  all->numRegs = attribute(cudaDevAttrMaxRegistersPerBlock) / all->maxThreadsPerBlock;
  all->maxDynamicSharedSizeBytes = kDefaultSharedBytes;
  // Those of the image, not of the GPU: CUB refuses a version that it was not compiled for.
  return keep(with_kernel(handle, [=](Kernel* kernel) {
    all->ptxVersion = ask_about("written for", kernel);
    all->binaryVersion = ask_about("assembled for", kernel);
    return *kernel->status;
  }));
}

ENTRY cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* handle, int, size_t) {
  return keep(one_block(blocks, handle));
}

ENTRY cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* handle, int, size_t,
                                                                         unsigned) {
  return keep(one_block(blocks, handle));
}

ENTRY cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* handle, const cudaLaunchConfig_t*) {
  return keep(one_block(clusters, handle));
}

ENTRY cudaError_t cudaLibraryLoadData(cudaLibrary_t* module, const void* image, cudaJitOption*, void**, unsigned,
                                      cudaLibraryOption*, void**, unsigned) {
  return keep(load_image(module, image));
}

ENTRY cudaError_t cudaLibraryGetKernel(cudaKernel_t* handle, cudaLibrary_t module, const char* name) {
  return keep(get_kernel(handle, module, name));
}

// The driver

ENTRY CUresult cuModuleLoad(CUmodule* module, const char* path) { return CUresult(load_file(module, path)); }
ENTRY CUresult cuModuleLoadData(CUmodule* module, const void* image) { return CUresult(load_image(module, image)); }

ENTRY CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return CUresult(load_image(module, image));
}

ENTRY CUresult cuLibraryLoadData(CUlibrary* module, const void* image, CUjit_option*, void**, unsigned,
                                 CUlibraryOption*, void**, unsigned) {
  return CUresult(load_image(module, image));
}

ENTRY CUresult cuLibraryLoadFromFile(CUlibrary* module, const char* path, CUjit_option*, void**, unsigned,
                                     CUlibraryOption*, void**, unsigned) {
  return CUresult(load_file(module, path));
}

ENTRY CUresult cuModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
  return CUresult(get_kernel(handle, module, name));
}

ENTRY CUresult cuLibraryGetKernel(CUkernel* handle, CUlibrary module, const char* name) {
  return CUresult(get_kernel(handle, module, name));
}

// DeepGEMM takes a cubin's only kernel without knowing its name. An empty name stands for that one.
ENTRY CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary) { return *count = 1, CUDA_SUCCESS; }

ENTRY CUresult cuLibraryEnumerateKernels(CUkernel* handles, unsigned, CUlibrary module) {
  return CUresult(get_kernel(handles, module, ""));
}

ENTRY CUresult cuKernelGetFunction(CUfunction* handle, CUkernel kernel) {
  return CUresult(load(*handle = reinterpret_cast<CUfunction>(kernel)));
}

ENTRY CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int value) {
  return CUresult(set_attribute(handle, which, value));
}

ENTRY CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel handle, CUdevice) {
  return CUresult(set_attribute(handle, which, value));
}

ENTRY CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction handle) {
  cudaFuncAttributes all;
  cudaError_t status = cudaFuncGetAttributes(&all, handle);
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? all.maxThreadsPerBlock
           : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? all.numRegs
                                                            : 0;
  return CUresult(status);
}

ENTRY CUresult cuKernelGetAttribute(int* value, CUfunction_attribute which, CUkernel handle, CUdevice) {
  return cuFuncGetAttribute(value, which, reinterpret_cast<CUfunction>(handle));
}

// The size that every GPU with clusters takes.
ENTRY CUresult cuOccupancyMaxPotentialClusterSize(int* blocks, CUfunction handle, const CUlaunchConfig*) {
  return *blocks = 8, CUresult(load(handle));
}

ENTRY CUresult cuOccupancyMaxActiveClusters(int* clusters, CUfunction handle, const CUlaunchConfig*) {
  return CUresult(one_block(clusters, handle));
}

ENTRY CUresult cuLaunchKernel(CUfunction handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                              unsigned shared, CUstream, void**, void**) {
  return CUresult(launch(handle, shared));
}

ENTRY CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void**, void**) {
  return CUresult(launch(handle, config->sharedMemBytes));
}
