cmake_minimum_required(VERSION 3.18...3.30)
project(resrgat_fast LANGUAGES NONE)

# With no toolchain the package still installs, and runs its reference.
include(CheckLanguage)
check_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT CMAKE_CXX_COMPILER OR NOT Python_Development.Module_FOUND)
  message(WARNING "No C++ compiler or no Python headers: the CPU kernels are not built")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  typedef float V __attribute__((vector_size(16)));
  int main() { V a = {}; if constexpr (true) a = a > a ? a : -a; return a[0]; }" HAS_VECTORS)
if(NOT HAS_VECTORS)
  message(WARNING "The CPU kernels need GCC or Clang with C++17: they are not built")
  return()
endif()
find_package(pybind11 CONFIG REQUIRED)

# One module per instruction set; resrgat_fast/cpu/extension.py picks one at import.
set(BUILDS generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND BUILDS avx2 avx512)
endif()
set(RESRGAT_BUILDS "${BUILDS}" CACHE STRING "Instruction sets to build")
set(FLAGS_avx2 -mavx2 -mfma)
set(FLAGS_avx512 -mavx2 -mfma -mavx512f -mavx512dq -mavx512vl -mavx512bw)

file(GLOB SOURCES CONFIGURE_DEPENDS *.cpp)
foreach(build IN LISTS RESRGAT_BUILDS)
  pybind11_add_module(_${build} NO_EXTRAS ${SOURCES})
  target_compile_definitions(_${build} PRIVATE MODULE_NAME=_${build})
  # No -ffast-math: NaN and infinity must come through.
  target_compile_options(_${build} PRIVATE
    -O2 -ffp-contract=fast -fno-trapping-math -fno-math-errno -Wall -Wno-psabi ${FLAGS_${build}})
  install(TARGETS _${build} LIBRARY DESTINATION resrgat_fast/cpu)
endforeach()
