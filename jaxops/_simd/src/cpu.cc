// What this processor can run. The loader asks the baseline library, which runs anywhere.

// The names that CMakeLists.txt gives the vector widths, widest first.
extern "C" [[gnu::visibility("default")]] const char* jaxops_supported_widths() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? "avx512 avx2 baseline" : "avx2 baseline";
  }
#endif
  return "baseline";
}
