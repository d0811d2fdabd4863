#pragma once
// What sources may have come to expect of the real header. A missing version would count as 0, with no error.
#include <array>
#include <cub/version.cuh>
#include <memory>
#include <thrust/version.h>

namespace thrust {
template <class T> struct complex;
template <class T> complex<T> polar(const T&, const T&);
}
