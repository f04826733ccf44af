cmake_minimum_required(VERSION 3.18)
project(jaxops LANGUAGES CXX)

option(JAXOPS_WERROR "Treat warnings as errors" OFF)
option(JAXOPS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(JAXOPS_PORTABLE_AVX512 "Build the AVX-512 code for AVX2, to test it" OFF)
set(JAXOPS_WIDTHS "baseline;avx2;avx512" CACHE STRING "The vector widths to build, where they apply")
# Most sources take less time to compile than their headers do, so CMake batches them in eights.
option(CMAKE_UNITY_BUILD "Compile several sources as one" ON)

# MSVC has no vector extensions, and MinGW's GCC does not align the stack for AVX.
if(WIN32)
  message(FATAL_ERROR "The CPU kernels do not support Windows.")
endif()

# A library built with one jaxlib's headers runs on that jaxlib and later ones only, which is why
# pyproject.toml builds with the oldest supported.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE jaxlib_dir)
if(NOT EXISTS "${jaxlib_dir}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "${Python_EXECUTABLE} has no jaxlib to take XLA's headers from.")
endif()
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(src ${PROJECT_SOURCE_DIR}/jaxops/_simd/src)
include_directories(${src})
include_directories(SYSTEM "${jaxlib_dir}/include")
link_libraries(Threads::Threads)
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=fast -fno-math-errno)
if(JAXOPS_WERROR)
  add_compile_options(-Werror)
endif()
if(JAXOPS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

# The compiler's libstdc++ may be newer than the one that Python loads, as under conda, so each
# library has a private copy where the linker can make one. The sanitizers need the shared one.
if(NOT JAXOPS_SANITIZE)
  include(CheckCXXSourceCompiles)
  set(private_runtime -static-libstdc++ -static-libgcc -Wl,--gc-sections
    -Wl,--version-script=${src}/exports.map)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared ${private_runtime})
  check_cxx_source_compiles("int main() { throw new int; }" JAXOPS_CAN_LINK_STATICALLY)
  if(JAXOPS_CAN_LINK_STATICALLY)
    add_link_options(${private_runtime})
  endif()
endif()

# The loader declines a library whose hash is not that of the sources beside the Python. An edit
# reruns CMake, and the hash has a target of its own so that nothing else is recompiled for it.
file(GLOB_RECURSE hashed CONFIGURE_DEPENDS ${src}/*.cc ${src}/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${hashed} jaxops/_simd/sources.py)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/jaxops/_simd/sources.py"
  OUTPUT_VARIABLE source_hash)
add_library(queries OBJECT ${src}/cpu.cc)
target_compile_definitions(queries PRIVATE JAXOPS_SOURCE_HASH="${source_hash}")

# These are compiled once and linked into every library. They must not depend on the vector width,
# so vector.h refuses to compile under JAXOPS_ANY_WIDTH.
add_library(common OBJECT
  ${src}/handler.cc
  ${src}/memory.cc
  ${src}/sets.cc
  ${src}/team.cc
  ${src}/recurrent/handlers.cc
  ${src}/recurrent/program.cc
  ${src}/recurrent/schedule.cc)
target_compile_definitions(common PRIVATE JAXOPS_ANY_WIDTH)

# The slowest to compile, matmul.cc and the sparse products, belong in different batches.
set(vector_sources
  ${src}/extremum.cc
  ${src}/factor.cc
  ${src}/few_rows.cc
  ${src}/matmul.cc
  ${src}/sequence_softmax.cc
  ${src}/recurrent/group.cc
  ${src}/recurrent/loop.cc
  ${src}/recurrent/operations.cc
  ${src}/rows.cc
  ${src}/top_k/candidates.cc
  ${src}/top_k/top_k.cc
  ${src}/sparse/gather.cc
  ${src}/sparse/handlers.cc
  ${src}/sparse/sample.cc
  ${src}/sparse/scatter.cc
  ${src}/sparse/softmax.cc)

# Each vector width is a library of its own. Within one library, the linker could hand an AVX copy
# of an inline function to code that must run without AVX.
function(add_width width)
  if(NOT width IN_LIST JAXOPS_WIDTHS)
    return()
  endif()
  set(target jaxops_${width})
  add_library(${target} MODULE ${vector_sources})
  set_target_properties(${target} PROPERTIES PREFIX lib SUFFIX .so)
  target_compile_options(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE common queries)
  install(TARGETS ${target} LIBRARY DESTINATION jaxops/_simd/lib)
endfunction()

# src/cpu.cc tells the loader which of these a processor can run.
add_width(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  # The matrix-vector loop takes a quarter longer if it straddles a cache line. For the other
  # sources, the padding gains nothing, and it slows top-k.
  set_source_files_properties(${src}/sparse/gather.cc PROPERTIES COMPILE_OPTIONS -falign-loops=64)
  add_width(avx2 -mavx2 -mfma -mf16c)  # Every processor with AVX2 has F16C.
  if(JAXOPS_PORTABLE_AVX512)
    target_compile_definitions(queries PRIVATE JAXOPS_PORTABLE_AVX512)
    add_width(avx512 -mavx2 -mfma -mf16c -Wno-psabi
      -include ${PROJECT_SOURCE_DIR}/tests/simd/portable_avx512.h)
  else()
    add_width(avx512 -mavx512f -mfma)
  endif()
endif()
