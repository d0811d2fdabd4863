// Only the adapter for CUTLASS 2.x names this.
#pragma once
namespace cutlass::epilogue::threadblock::detail {
template <class> extern const bool is_2x_evt_v;
}
