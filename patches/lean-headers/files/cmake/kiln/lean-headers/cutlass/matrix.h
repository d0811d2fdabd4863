// Only CUTLASS's quaternions name these.
#pragma once
namespace cutlass {
template <class, int, int> struct Matrix;
template <class T> using Matrix3x1 = Matrix<T, 3, 1>;
template <class T> using Matrix3x3 = Matrix<T, 3, 3>;
template <class T> using Matrix4x4 = Matrix<T, 4, 4>;
}
