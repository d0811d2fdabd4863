#include "mma.cuh"

__global__ void gemm_enable_sm80_to_sm89(unsigned* x) {
#if __CUDA_ARCH__ < 890
  multiply(x);
#else
  __trap();
#endif
}

void launch_c2x(unsigned* x) { gemm_enable_sm80_to_sm89<<<1, 32>>>(x); }
