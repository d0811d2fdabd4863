#include <cutlass/cutlass.h>

#include "mma.cuh"

// Like CUTLASS's, it compiles to nothing unless the target is the family one.
__global__ void gemm_enable_sm100(unsigned* x) {
#ifdef __CUDA_ARCH_FAMILY_SPECIFIC__
  multiply(x + CUTLASS_TILE);
#else
  __trap();
#endif
}
