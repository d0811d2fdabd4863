"""Which names of one source could reach another."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files

from vllm_kiln.pipeline.merge.names import IncludeTree, find_leaks, scan


@pytest.mark.parametrize(
    ("code", "declared"),
    [
        ("namespace a { namespace { static int x = y, z[2]; } }", "x z"),
        ("template <typename T, int N = 4> __global__ void __launch_bounds__(N) k(T t) { int local; }", "k"),
        ("template <> struct Traits<half> { int member; };", "Traits"),
        ("struct Derived : public std::base {};", "Derived"),
        ("using torch::Tensor; using Alias = Other<int>; typedef int word;", "Tensor Alias word"),
        ("enum Plain { kOne }; enum class Scoped { kTwo };", "Plain kOne Scoped"),
        ("float2 operator+(float2 a, float2 b);", "operator"),
        ("constexpr int kMask = 1 << 4; int after;", "kMask after"),
        ('extern "C" { void plain(); }', "plain"),
        ("REGISTER(_C, CUDA, m) { m.impl(); }\nvoid Type::method() {}", ""),
        ('// int a;\n/* int b; */ auto c = "int d; {";', "c"),
        ("#ifdef USE_ROCM\nint hip;\n#else\nint cuda;\n#endif\r\n", "cuda"),
        ("#ifndef USE_ROCM\n#if A\nint a;\n#else\nint b;\n#endif\n#else\nint hip;\n#endif", "a b"),
        ("#if defined(USE_ROCM) || B\nint either;\n#endif", "either"),
    ],
)
def test_the_names_at_namespace_scope(code, declared):
    assert scan(code).declared == set(declared.split())


def test_every_name_counts_where_the_brackets_do_not_match():
    assert "inner" in scan("#if A\nvoid f() {\n#else\nvoid g() {\n#endif\n int inner; }").declared


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("half max(half, half);", "int f() { return max(1, 2); }", "max"),
        ("half max(half, half);", "int f() { return std::max(1, limits.max()); }", ""),
        ("half operator*(half, half);", "float square(half x) { return x * x; }", "operator"),
        ("#define SIZE 4", "#ifndef SIZE\n#endif", "SIZE"),
        ("#define SIZE 4\n#undef SIZE", "#ifndef SIZE\n#endif", ""),
        ('#define SPACE moe\n#include "shared.h"', '#include "shared.h"', "SPACE"),
        ('#include "shared.h"', '#include "shared.h"\nint x = common;', ""),
        ('#include "shared.h"', "int common;", "common"),
        ("using namespace a::b;", "int x;", "a::b"),
    ],
)
def test_what_reaches_the_next_source(tmp_path, first, second, names):
    write_files(tmp_path, {"in/first.cu": first, "second.cu": second, "shared.h": "namespace SPACE { int common; }"})
    tree = IncludeTree(tmp_path)
    closures = (tree.find_closure(tmp_path / name) for name in ("in/first.cu", "second.cu"))
    assert find_leaks(*closures) == set(names.split())


PIECES = [*"(){}[]<>=;,:\"'\\\n# ", "//", "/*", "*/", "::", "name ", "namespace ", "using ", "enum ", "#else", "#endif"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_declares_only_what_it_mentions(text):
    file = scan(text)
    assert file.declared <= file.mentioned
