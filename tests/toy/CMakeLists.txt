cmake_minimum_required(VERSION 3.26)
# CMake's trial compiles would take longer than the toy's own.
set(CMAKE_CXX_COMPILER_FORCED ON)
set(CMAKE_CUDA_COMPILER_FORCED ON)
set(CMAKE_SIZEOF_VOID_P 8)
project(toy LANGUAGES CXX)
# Parsing the standard library is most of a toy compile, and C++14's is much smaller than C++20's.
set(CMAKE_CXX_STANDARD 14)
string(APPEND CMAKE_CUDA_FLAGS " -std=c++14")

include(${CMAKE_CURRENT_LIST_DIR}/cmake/utils.cmake)

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
link_directories(${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
set(TORCH "${Torch_DIR}/../../..")

set(CUTLASS_REVISION "v1.0")
add_subdirectory($ENV{VLLM_CUTLASS_SRC_DIR} cutlass)

cuda_archs_loose_intersection(CUDA_ARCHS "8.0;8.6;8.7;9.0;11.0;12.0" "$ENV{TORCH_CUDA_ARCH_LIST}")

function(add_units list archs)
  if(archs)
    gencode("${ARGN}" "${archs}")
    set(${list} ${${list}} ${ARGN} PARENT_SCOPE)
  endif()
endfunction()

add_units(MAIN "${CUDA_ARCHS}" csrc/layernorm.cu csrc/entry.cu)
gencode(csrc/layernorm.cu 10.3a)

cuda_archs_loose_intersection(MARLIN_ARCHS "8.0+PTX" "${CUDA_ARCHS}")
add_units(MAIN "${MARLIN_ARCHS}" csrc/quantization/marlin/marlin.cu)

cuda_archs_loose_intersection(SCALED_MM_ARCHS "11.0f" "${CUDA_ARCHS}")
add_units(MAIN "${SCALED_MM_ARCHS}" csrc/quantization/cutlass/scaled_mm_sm100.cu)

cuda_archs_loose_intersection(SCALED_MM_2X_ARCHS "8.0;8.9+PTX" "${CUDA_ARCHS}")
add_units(MAIN "${SCALED_MM_2X_ARCHS}" csrc/quantization/cutlass/scaled_mm_c2x.cu)

add_units(MOE "${CUDA_ARCHS}" csrc/moe/topk.cu)

function(extension name)
  Python_add_library(${name} MODULE USE_SABI 3.11 WITH_SOABI ${ARGN})
  target_include_directories(${name} PRIVATE csrc ${TORCH}/include ${CUTLASS_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE ${TORCH}/lib/libtorch.so ${TORCH}/lib/libtorch_cpu.so cudart)
  install(TARGETS ${name} LIBRARY DESTINATION vllm)
endfunction()

extension(_C csrc/bindings.cpp ${MAIN})
extension(_moe_C ${MOE})
if(SCALED_MM_2X_ARCHS)
  target_compile_definitions(_C PRIVATE ENABLE_SCALED_MM_C2X=1)
endif()

include(cmake/external_projects/flash_attn.cmake)
