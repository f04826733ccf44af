// Queries that library.py makes before it registers any kernel.

// Raise this, and `_INTERFACE` in library.py, whenever a kernel's arrays or attributes change.
extern "C" [[gnu::visibility("default")]] int jaxops_interface() { return 2; }

// The vector widths that this processor can run, widest first, as CMakeLists.txt names them. The
// loader asks the baseline library, which runs anywhere.
extern "C" [[gnu::visibility("default")]] const char* jaxops_supported_widths() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? "avx512 avx2 baseline" : "avx2 baseline";
  }
#endif
  return "baseline";
}
