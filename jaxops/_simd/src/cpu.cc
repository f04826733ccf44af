// Queries that loading.py makes before it registers any kernel.
#include "xla/ffi/api/c_api.h"

#define JAXOPS_QUERY extern "C" [[gnu::visibility("default")]]

// What sources.py gave when this library was built.
JAXOPS_QUERY const char* jaxops_source_hash() { return JAXOPS_SOURCE_HASH; }

// The version of XLA's foreign function interface that this library was built for.
JAXOPS_QUERY int jaxops_ffi_major() { return XLA_FFI_API_MAJOR; }
JAXOPS_QUERY int jaxops_ffi_minor() { return XLA_FFI_API_MINOR; }

// The vector widths that this processor can run, widest first, as CMakeLists.txt names them. The
// loader asks the baseline library, which runs anywhere.
JAXOPS_QUERY const char* jaxops_supported_widths() {
#if defined(JAXOPS_PORTABLE_AVX512)  // See .ci/avx512.
  return "avx512";
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? "avx512 avx2 baseline" : "avx2 baseline";
  }
#endif
  return "baseline";
}
