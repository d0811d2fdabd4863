// The line to vllm-kiln.
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <map>

#include "device.h"

namespace {

[[noreturn]] void give_up() {
  fputs("The simulated GPU works only inside `vllm-kiln rehearse`.\n", stderr);
  _exit(70);
}

int connection() {
  static int descriptor;
  static pid_t owner;
  if (owner != getpid()) {
    const char* path = getenv("KILN_DEVICE_SOCKET");
    sockaddr_un address{AF_UNIX};
    if (!path) give_up();
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(descriptor, reinterpret_cast<sockaddr*>(&address), sizeof address)) give_up();
    owner = getpid();
  }
  return descriptor;
}

thread_local cudaError_t last_error;

}  // namespace

long ask(const char* format, ...) {
  Turn turn;
  va_list words;
  va_start(words, format);
  bool sent = vdprintf(connection(), format, words) > 0 && write(connection(), "\n", 1) == 1;
  va_end(words);
  long answer;
  if (!sent || TEMP_FAILURE_RETRY(recv(connection(), &answer, sizeof answer, MSG_WAITALL)) != sizeof answer) give_up();
  return answer;
}

int attribute(int which) {
  Turn turn;
  auto [entry, is_new] = forever<std::map<int, int>>().try_emplace(which);
  if (is_new) entry->second = ask("attribute\t%d", which);
  return entry->second;
}

cudaError_t keep(int status) { return status ? last_error = cudaError_t(status) : cudaSuccess; }

// Every entry point that no file here defines comes to this.
extern "C" int kiln_unmodelled(const char* name, const void* caller) {
  Dl_info library{};
  if (dladdr(caller, &library)) fprintf(stderr, "The simulated GPU declines %s, from %s.\n", name, library.dli_fname);
  return ask("unmodelled\t%s", name);
}

ENTRY cudaError_t cudaPeekAtLastError() { return last_error; }

ENTRY cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

// In the runtime's own words, so that vLLM's log reads as it would on the GPU.
ENTRY const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidKernelImage: return "device kernel image is invalid";
    case cudaErrorNoKernelImageForDevice: return "no kernel image is available for execution on the device";
    case cudaErrorUnsupportedPtxVersion: return "the provided PTX was compiled with an unsupported toolchain.";
    case cudaErrorSymbolNotFound: return "named symbol not found";
    case cudaErrorLaunchFailure: return "unspecified launch failure";
    case cudaErrorInvalidDeviceFunction: return "invalid device function";
    case cudaErrorNotSupported: return "the simulated GPU does not model this call";
    default: return "an error that the simulated GPU has no words for";
  }
}

ENTRY const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

ENTRY CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

ENTRY CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }
