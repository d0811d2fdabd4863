#pragma once

// One tensor-core multiply: what tells a real GEMM from a hollow one.
__device__ __forceinline__ void multiply(unsigned* x) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3}, {%4}, {%0,%1};"
               : "+r"(x[0]), "+r"(x[1])
               : "r"(x[2]), "r"(x[3]), "r"(x[4]));
}
