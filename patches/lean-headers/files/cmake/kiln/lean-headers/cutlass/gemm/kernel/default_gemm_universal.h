// In place of all of CUTLASS 2.x, what its adapter needs in order to be parsed.
#include <cutlass/tensor_ref.h>
