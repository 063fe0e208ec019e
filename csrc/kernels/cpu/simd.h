// A register of floats, in the vector extension of GCC and Clang. The compiler's flags choose the
// instructions, so everything here has internal linkage: two builds of it must never be merged.
#pragma once

#include <cstring>
#include <initializer_list>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "host_floats.h"

namespace lapa2::cpu {
namespace {

#ifdef __AVX2__
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));

inline Floats splat(float x) { return x - Floats{}; }
inline void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }

inline Floats load(const float* source) {
  Floats x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

#ifdef __AVX2__

inline __m128i load_halves(const void* source) {
  return _mm_loadu_si128(static_cast<const __m128i*>(source));
}
inline Floats load(const Float16* source) { return _mm256_cvtph_ps(load_halves(source)); }
inline Floats load(const BFloat16* source) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(source)), 16));
}

// target[i] = the sum of x[i]'s lanes.
inline void store_sums(float* target, const Floats (&x)[4]) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  _mm_storeu_ps(target, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

#else

template <class T>
inline Floats load(const T* source) {
  return Floats{widen(source[0]), widen(source[1]), widen(source[2]), widen(source[3])};
}

inline void store_sums(float* target, const Floats (&x)[4]) {
  for (int i = 0; i < 4; ++i) target[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
}

#endif

// The last `count` elements of a row, fewer than kWidth, and then zeros.
template <class T>
inline Floats load_partial(const T* source, int count) {
  T padded[kWidth] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}

inline float sum_lanes(Floats x) {
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += x[i];
  return sum;
}

inline float max_lanes(Floats x) {
  float max = x[0];
  for (int i = 1; i < kWidth; ++i) max = x[i] > max ? x[i] : max;
  return max;
}

// exp(x) for x <= 0. NaN stays NaN. Below -80 it gives 0, which keeps slow subnormals away.
inline Floats exp_nonpositive(Floats x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to a whole number, which the low bits then hold.
  constexpr float kRounder = 0x1.8p23f;
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = splat(1.f / 720);  // Taylor's; |r| <= 0.35 leaves an error below 2e-7
  for (const float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + c;
  const Ints exponent = ((reinterpret_cast<Ints>(shifted) & 0xff) + 127) & 0xff;
  return x < -80.f ? Floats{} : series * reinterpret_cast<Floats>(exponent << 23);
}

}  // namespace
}  // namespace lapa2::cpu
