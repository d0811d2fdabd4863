// Stands in for the template KILN_LAUNCHER. Piece KILN_PIECE compiles its own instances, and calls the other pieces'.
#include <initializer_list>
#include <limits>
#include <utility>

template <class...> struct KilnTypes;
template <class Types, auto... values> struct KilnInstance {};

// nvcc and GCC must come to the same number. A type counts by its digits, which tell FP16 from BF16.
template <class... Types, auto... values> constexpr unsigned kiln_piece(KilnInstance<KilnTypes<Types...>, values...>) {
  unsigned mixed = 0;
  for (unsigned part : {unsigned(std::numeric_limits<Types>::digits)..., unsigned(values)...}) {
    mixed = (mixed + part) * 17 % 65521;
  }
  return 1 + mixed % KILN_PIECES;
}

struct KILN_SOURCE;
template <class Source, class Instance, class... Arguments> struct KilnCall {
#pragma nv_diag_suppress 1301
#pragma GCC diagnostic ignored "-Wnon-template-friend"
  friend void kiln_call(KilnCall, Arguments&&...);
};

template <class... Types, auto... values, class... Arguments>
void kiln_launch(KilnInstance<KilnTypes<Types...>, values...>, Arguments&&...);

// Only where this is instantiated does the function get its body, and the kernels their code.
template <class Instance, class... Arguments> struct KilnLauncher {
  __attribute__((used)) friend void kiln_call(KilnCall<KILN_SOURCE, Instance, Arguments...>, Arguments&&... arguments) {
    kiln_launch(Instance{}, std::forward<Arguments>(arguments)...);
  }
};

template <class Instance, class... Arguments> void kiln_route(Arguments&&... arguments) {
  if constexpr (kiln_piece(Instance{}) == KILN_PIECE) static_assert(sizeof(KilnLauncher<Instance, Arguments...>) > 0);
  kiln_call(KilnCall<KILN_SOURCE, Instance, Arguments...>{}, std::forward<Arguments>(arguments)...);
}

template <class T, auto... values, class... Arguments> void KILN_LAUNCHER(Arguments&&... arguments) {
  kiln_route<KilnInstance<KilnTypes<T>, values...>>(std::forward<Arguments>(arguments)...);
}
template <class T, class U, auto... values, class... Arguments> void KILN_LAUNCHER(Arguments&&... arguments) {
  kiln_route<KilnInstance<KilnTypes<T, U>, values...>>(std::forward<Arguments>(arguments)...);
}

namespace KILN_SCOPE {
using ::KILN_LAUNCHER;
// A source that is left out has no such template, and its pieces must compile all the same.
template <int> void kiln_whole();
}
