// The host's pass would instantiate all of a kernel's code, and then drop it.
#pragma once
#ifdef __CUDA_ARCH__
#include_next <cutlass/device_kernel.h>
#else
#define device_kernel kiln_unused_kernel
#include_next <cutlass/device_kernel.h>
#undef device_kernel
namespace cutlass {
template <class Operator> CUTLASS_GLOBAL void device_kernel(typename Operator::Params const) {}
}
#endif
