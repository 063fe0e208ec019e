// Arithmetic on registers of any width, in the vector extension of GCC and Clang.
#pragma once

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "cpu/instructions.h"

namespace lapa2::cpu {
namespace {

constexpr int kCacheLine = 64;
// Adding this rounds a small float to a whole number, which the sum's low bits then hold.
constexpr float kRounder = 0x1.8p23f;

constexpr int smaller(int a, int b) { return a < b ? a : b; }

inline Floats splat(float x) { return x - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline void store(float* target, Floats x) { std::memcpy(target, &x, sizeof x); }

// For weights, which should not push the interpreter's own data out of the caches.
inline void prefetch_once(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 0);
}

// A count of elements that fills a register. Any other is an int, and is less.
struct Whole {};

template <class Register, class T>
inline Register read(const T* source, Whole) {
  Register x;
  std::memcpy(&x, source, sizeof x);
  return x;
}

template <class Register, class T>
inline Register read(const T* source, int count) {
  return read_partly<Register>(source, count * sizeof(T));
}

template <class T, class Count = Whole>
inline Floats load(const T* source, Count count = {}) {
  if constexpr (std::is_same_v<T, float>) {
    return read<Floats>(source, count);
  } else {
    return to_floats(T{}, read<Halves>(source, count));
  }
}

// Calls visit(column, count) for each register of a row.
template <int kColumns = kWidth, class Visit>
inline void for_columns(int first, int size, Visit visit) {
  int column = first;
  for (; column + kColumns <= size; column += kColumns) visit(column, Whole{});
  if (column < size) visit(column, size - column);
}

// The operands of a dot product. bfloat16 stays in pairs where the processor multiplies those.
template <class T>
struct Dot {
  static constexpr bool kInPairs = kMultipliesPairs && std::is_same_v<T, BFloat16>;
  static constexpr int kColumns = kInPairs ? 2 * kWidth : kWidth;
  using Operand = std::conditional_t<kInPairs, Pairs, Floats>;

  template <class Count>
  static Operand operand(const T* source, Count count) {
    if constexpr (kInPairs) {
      return read<Pairs>(source, count);
    } else {
      return load(source, count);
    }
  }
};

inline Floats multiply_add(Floats sums, Floats a, Floats b) { return sums + a * b; }

// Lane l gets lane kPick(l) of a and b side by side.
template <int (*kPick)(int)>
inline Floats shuffle(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
    return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
  }(std::make_integer_sequence<int, kWidth>{});
}

template <int kBit, int kFlip>
constexpr int from_a_or_b(int lane) {
  return (lane & kBit ? kWidth : 0) + (lane ^ kFlip);
}

// Lane i of the result is the sum of the lanes of x[i], for i below kCount. Each is added up in the
// same order, wherever it stands.
template <int kCount, int kBit = kWidth / 2>
inline Floats sum_each(const Floats* x) {
  if constexpr (kBit == 0) {
    return x[0];
  } else {
    constexpr int kLeft = smaller(kCount, kBit);
    Floats halved[kLeft];
#pragma GCC unroll 8
    for (int i = 0; i < kLeft; ++i) {
      const Floats a = x[i], b = i + kBit < kCount ? x[i + kBit] : a;
      halved[i] = shuffle<from_a_or_b<kBit, 0>>(a, b) + shuffle<from_a_or_b<kBit, kBit>>(a, b);
    }
    return sum_each<kLeft, kBit / 2>(halved);
  }
}

// target[i] = the sum of x[i]'s lanes.
template <int kCount>
inline void store_sums(float* target, const Floats* x) {
  const Floats sums = sum_each<smaller(kCount, kWidth)>(x);
  std::memcpy(target, &sums, smaller(kCount, kWidth) * sizeof(float));
  if constexpr (kCount > kWidth) store_sums<kCount - kWidth>(target + kWidth, x + kWidth);
}

inline float sum_lanes(Floats x) { return sum_each<1>(&x)[0]; }

template <int kBit = kWidth / 2>
inline float max_lanes(Floats x) {
  if constexpr (kBit == 0) {
    return x[0];
  } else {
    return max_lanes<kBit / 2>(larger(x, shuffle<from_a_or_b<0, kBit>>(x, x)));
  }
}

// exp(x) for x <= 0. NaN stays NaN. Below -80 it gives 0, which keeps slow subnormals away.
inline Floats exp_nonpositive(Floats x) {
  // x = n ln 2 + r, for a whole n.
  const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Floats series = splat(1.f / 720);  // Taylor's; |r| <= 0.35 leaves an error below 2e-7
  for (const float c : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + c;
  const Pairs power = (reinterpret_cast<Pairs>(shifted) + 127) << 23;
  return x < -80.f ? Floats{} : series * reinterpret_cast<Floats>(power);
}

template <int>
struct Size {};

// Cuts `count` into bands of kMost, and calls visit(first, size). The last two share what is left,
// since a narrow band is slow.
template <int kMost, class Visit>
void for_each_band(int count, Visit visit) {
  const auto call = [&]<int... kSizes>(int first, int size, std::integer_sequence<int, kSizes...>) {
    ((size == kSizes + 1 ? visit(first, Size<kSizes + 1>{}) : void()), ...);
  };
  for (int first = 0, size; first < count; first += size) {
    const int left = count - first;
    size = left <= kMost ? left : smaller(kMost, (left + 1) / 2);
    call(first, size, std::make_integer_sequence<int, kMost>{});
  }
}

}  // namespace
}  // namespace lapa2::cpu
