// Lets the AVX-512 code run on a processor with AVX2. .ci/avx512 includes this before every source.
//
// The compiler splits the 64-byte vectors itself, so only the intrinsics are defined here, after
// Intel's descriptions. One that is missing is a compile error. SIMDe 0.8.2 cannot stand in: its
// masked load reads every lane, and its masked store writes zeros to the lanes that are masked off.
#pragma once

#include <immintrin.h>

#define __AVX512F__ 1

#define _mm512_maskz_loadu_ps portable::maskz_loadu_ps
#define _mm512_mask_storeu_ps portable::mask_storeu_ps
#define _mm512_maskz_cvtepu16_epi32 portable::maskz_cvtepu16_epi32
#define _mm512_maskz_cvtph_ps portable::maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph  // A macro, unless the compiler optimises.
#define _mm512_maskz_cvtps_ph portable::maskz_cvtps_ph
#define _mm512_maskz_max_ps portable::maskz_max_ps
#define _mm512_maskz_min_ps portable::maskz_min_ps

namespace portable {

inline __m512 maskz_loadu_ps(__mmask16 mask, const float* from) {
  __m512 x = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) x[lane] = from[lane];
  }
  return x;
}

inline void mask_storeu_ps(float* to, __mmask16 mask, __m512 x) {
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) to[lane] = x[lane];
  }
}

inline __m512i maskz_cvtepu16_epi32(__mmask16 mask, __m256i halves) {
  __v16su x = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) x[lane] = __v16hu(halves)[lane];
  }
  return __m512i(x);
}

inline __m512 maskz_cvtph_ps(__mmask16 mask, __m256i halves) {
  __m512 x = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) x[lane] = _cvtsh_ss(__v16hu(halves)[lane]);
  }
  return x;
}

// Only to the nearest.
inline __m256i maskz_cvtps_ph(__mmask16 mask, __m512 x, int) {
  __v16hu halves = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) halves[lane] = _cvtss_sh(x[lane], _MM_FROUND_TO_NEAREST_INT);
  }
  return __m256i(halves);
}

inline __m512 maskz_max_ps(__mmask16 mask, __m512 a, __m512 b) {
  __m512 x = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) x[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
  }
  return x;
}

inline __m512 maskz_min_ps(__mmask16 mask, __m512 a, __m512 b) {
  return -maskz_max_ps(mask, -a, -b);
}

}  // namespace portable
