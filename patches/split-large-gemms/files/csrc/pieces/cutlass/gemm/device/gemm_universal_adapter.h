// Of a source's CUTLASS GEMMs, piece KILN_PIECE compiles its own, and calls the others in the pieces that have them.
#pragma once
#include_next <cutlass/gemm/device/gemm_universal_adapter.h>

namespace cutlass::gemm::device {
constexpr int kiln_bits(int number) { return number ? 1 + kiln_bits(number / 2) : 0; }

// By the tile's proportions, since kernels of one tile share most of their templates.
template <template <class...> class Tile, class M, class N, class... Rest>
constexpr int kiln_piece(Tile<M, N, Rest...>) {
  return 1 + (kiln_bits(M::value) + 2 * kiln_bits(N::value)) % KILN_PIECES;
}

enum class KilnStep { check, measure, initialize, run };

// A kernel's own type may be in an anonymous namespace, so it is known by its source and its arguments.
struct KILN_SOURCE;
template <class Source, class Arguments> struct KilnKey {
  friend size_t kiln_call(KilnKey, KilnStep, Arguments const&, void*, cudaStream_t);
};
template <class K> using KilnKeyOf = KilnKey<KILN_SOURCE, typename K::Arguments>;

// Only where this is instantiated does the function get its body, and the kernel its code.
template <class K> struct KilnOwner {
  __attribute__((used)) friend size_t kiln_call(KilnKeyOf<K>, KilnStep step, typename K::Arguments const& arguments,
                                                void* workspace, cudaStream_t stream) {
    GemmUniversalAdapter<K> gemm;
    if (step == KilnStep::check) return size_t(gemm.can_implement(arguments));
    if (step == KilnStep::measure) return gemm.get_workspace_size(arguments);
    if (step == KilnStep::initialize) return size_t(gemm.initialize(arguments, workspace, stream));
    return size_t(gemm.run(arguments, workspace, stream));
  }
};

// It has only those of the adapter's members that need no state. A source that uses another is compiled whole.
template <class K> struct KilnAdapter {
  using GemmKernel = K;
  using Arguments = typename K::Arguments;

  static size_t call(KilnStep step, Arguments const& arguments, void* workspace = {}, cudaStream_t stream = {}) {
    if constexpr (kiln_piece(typename K::TileShape{}) == KILN_PIECE) static_assert(sizeof(KilnOwner<K>) > 0);
    return kiln_call(KilnKeyOf<K>{}, step, arguments, workspace, stream);
  }
  static Status can_implement(Arguments const& arguments) { return Status(call(KilnStep::check, arguments)); }
  static size_t get_workspace_size(Arguments const& arguments) { return call(KilnStep::measure, arguments); }
  Status initialize(Arguments const& arguments, void* workspace = {}, cudaStream_t stream = {}) {
    return Status(call(KilnStep::initialize, arguments, workspace, stream));
  }
  Status run(Arguments const& arguments, void* workspace = {}, cudaStream_t stream = {}) {
    return Status(call(KilnStep::run, arguments, workspace, stream));
  }
};
}
#define GemmUniversalAdapter KilnAdapter
