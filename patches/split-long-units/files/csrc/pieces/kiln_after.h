// Calls the source's own template, which the piece has renamed.
template <class... Types, auto... values, class... Arguments>
void kiln_launch(KilnInstance<KilnTypes<Types...>, values...>, Arguments&&... arguments) {
  using namespace KILN_SCOPE;
  kiln_whole<Types..., values...>(std::forward<Arguments>(arguments)...);
}
