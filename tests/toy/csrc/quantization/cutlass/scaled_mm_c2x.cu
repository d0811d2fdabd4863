#include "mma.cuh"

__global__ void gemm_enable_sm80_to_sm89(unsigned* x) {
#if __CUDA_ARCH__ < 890
  multiply(x);
#else
  __trap();
#endif
}
