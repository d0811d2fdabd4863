// A GPU that computes nothing, behind the public CUDA runtime, driver and NVML APIs.
// It decides nothing either: vllm-kiln, at the other end of a socket, says what the GPU is like and which code it runs.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>
#include <string>

#define ENTRY extern "C" [[gnu::visibility("default")]]

// Sends one line of tab-separated words, and returns the number that comes back.
[[gnu::format(printf, 1, 2)]] long ask(const char* format, ...);
int attribute(int which);

// The runtime keeps a call's failure for cudaGetLastError. Its codes are the driver's.
cudaError_t keep(int status);

// Libraries register before our constructors have run, and free memory after our destructors would have.
template <class T>
T& forever() {
  static T* value = new T;
  return *value;
}

struct Turn : std::lock_guard<std::recursive_mutex> {
  Turn() : lock_guard(forever<std::recursive_mutex>()) {}
};

inline const char* device_name() { return getenv("KILN_DEVICE_NAME"); }
size_t total_bytes();
size_t free_bytes();
