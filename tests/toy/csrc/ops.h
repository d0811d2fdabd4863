#pragma once
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <string>

// Declares an op when the library loads, and gives it a CUDA kernel that does nothing.
struct Op {
  Op(const char* space, const char* name) {
    TorchLibraryHandle schemas, kernels;
    aoti_torch_library_init_fragment(space, __FILE__, __LINE__, &schemas);
    aoti_torch_library_def(schemas, (std::string(name) + "(Tensor x) -> ()").c_str());
    aoti_torch_library_init_impl(space, "CUDA", __FILE__, __LINE__, &kernels);
    aoti_torch_library_impl(kernels, name, [](StableIValue*, uint64_t, uint64_t) {});
  }
};
