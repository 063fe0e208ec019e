// Conversions between float and the 16-bit types, for code that runs on the CPU.
#pragma once

#include <cmath>
#include <cstring>

#include "params.h"

namespace lapa2 {

template <class To, class From>
inline To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

inline float widen(float x) { return x; }
inline float widen(BFloat16 x) { return same_bits<float>(uint32_t{x.bits} << 16); }

inline float widen(Float16 x) {
  const uint32_t magnitude = x.bits & 0x7fffu;
  float value = same_bits<float>((magnitude << 13) + ((127u - 15u) << 23));
  if (magnitude < 0x400u) value = static_cast<float>(magnitude) * 0x1p-24f;  // subnormal
  if (magnitude >= 0x7c00u) value = magnitude == 0x7c00u ? INFINITY : NAN;
  return x.bits & 0x8000u ? -value : value;
}

// Drops the low `bits` bits, rounding to nearest with ties to even.
inline uint32_t round_off(uint32_t x, int bits) {
  return (x + (1u << (bits - 1)) - 1u + (x >> bits & 1u)) >> bits;
}

template <class T>
T narrow(float x);

template <>
inline float narrow<float>(float x) {
  return x;
}

template <>
inline BFloat16 narrow<BFloat16>(float x) {
  return {static_cast<uint16_t>(std::isnan(x) ? 0x7fffu : round_off(same_bits<uint32_t>(x), 16))};
}

template <>
inline Float16 narrow<Float16>(float x) {
  if (std::isnan(x)) return {0x7fff};
  const float size = std::fabs(x);
  uint32_t magnitude = 0x7c00u;
  if (size < 0x1p-14f) {
    magnitude = static_cast<uint32_t>(std::nearbyint(size * 0x1p24f));  // subnormal
  } else if (size < 0x1p16f) {
    magnitude = round_off(same_bits<uint32_t>(size) - ((127u - 15u) << 23), 13);
  }
  return {static_cast<uint16_t>(magnitude | (std::signbit(x) ? 0x8000u : 0u))};
}

}  // namespace lapa2
