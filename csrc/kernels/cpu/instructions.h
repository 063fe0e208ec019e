// All that differs between instruction sets: the registers, and the operations that the vector
// extension of GCC and Clang cannot express. The compiler's flags choose among them, so everything
// here has internal linkage: two builds of it must never be merged.
#pragma once

#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "host_floats.h"

namespace lapa2::cpu {
namespace {

#if defined(__AVX512BF16__)
constexpr char kIsaName[] = "AVX-512 with bf16";
#elif defined(__AVX512VNNI__)
constexpr char kIsaName[] = "AVX-512 with VNNI";
#elif defined(__AVX512F__)
constexpr char kIsaName[] = "AVX-512";
#elif defined(__AVXVNNI__)
constexpr char kIsaName[] = "AVX2 with VNNI";
#elif defined(__AVX2__)
constexpr char kIsaName[] = "AVX2";
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr char kIsaName[] = "NEON with bf16";
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr char kIsaName[] = "NEON with dotprod";
#elif defined(__aarch64__)
constexpr char kIsaName[] = "NEON";
#else
constexpr char kIsaName[] = "portable";
#endif

#if defined(__AVX512F__)
constexpr int kWidth = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kWidth = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kWidth = 4, kRegisters = 32;
#else
constexpr int kWidth = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));  // kWidth 16-bit numbers
using Pairs = uint32_t __attribute__((vector_size(4 * kWidth)));   // twice as many

// A register's first `bytes` from memory, and zeros after them.
template <class Register>
inline Register read_partly(const void* source, int bytes) {
  Register x{};
#if defined(__AVX512F__)
  const __m512i all = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, source);
  std::memcpy(&x, &all, sizeof x);
#else
  std::memcpy(&x, source, bytes);
#endif
  return x;
}

// The masked forms spare GCC 12 a false warning about its own header.
inline Floats to_floats(Float16, Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
  const auto lane = [&](int i) { return widen(Float16{x[i]}); };
  return Floats{lane(0), lane(1), lane(2), lane(3)};
#endif
}

inline Floats to_floats(BFloat16, Halves x) {
#if defined(__AVX512F__)
  const auto wide = _mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(x));
#elif defined(__AVX2__)
  const auto wide = _mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(x));
#elif defined(__aarch64__)
  const auto wide = vmovl_u16(x);
#else
  const auto wide = __builtin_convertvector(x, Pairs);
#endif
  return reinterpret_cast<Floats>(reinterpret_cast<Pairs>(wide) << 16);
}

// To each lane of `sums`, this adds the two products of its pairs of bfloat16.
#if defined(__AVX512BF16__)
constexpr bool kMultipliesPairs = true;
inline Floats multiply_add(Floats sums, Pairs a, Pairs b) {
  return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kMultipliesPairs = true;
inline Floats multiply_add(Floats sums, Pairs a, Pairs b) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
#else
constexpr bool kMultipliesPairs = false;
#endif

// To each lane of `sums`, `multiply_add` adds the four products of its 8-bit integers. VNNI takes
// its weights unsigned, and so with an offset. One input serves `kQuadsAcross` registers of them.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int kWeightOffset = 128, kQuadsAcross = kRegisters / 16;
using Quads = Ints;
inline Quads weight_quads(Ints bytes) { return bytes ^ static_cast<int32_t>(0x80808080); }
inline Quads input_quads(Ints bytes) { return bytes; }
inline Ints multiply_add(Ints sums, Quads w, Quads x) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(w), __m512i(x)));
#else
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(w), __m256i(x)));
#endif
}
#elif defined(__aarch64__)
constexpr int kWeightOffset = 0, kQuadsAcross = 2;
using Quads = int8x16_t;
inline Quads weight_quads(Ints bytes) { return vreinterpretq_s8_s32(bytes); }
inline Quads input_quads(Ints bytes) { return weight_quads(bytes); }
inline Ints multiply_add(Ints sums, Quads w, Quads x) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, w, x);
#else
  // No value is -128, so the sum of two products fits in 16 bits.
  const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x)), high = vmull_high_s8(w, x);
  return vpadalq_s16(sums, vpaddq_s16(low, high));
#endif
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
// One operand must be unsigned, so the inputs hand their signs to the weights. No value is -128, so
// the sum of two products fits in 16 bits.
constexpr int kWeightOffset = 0, kQuadsAcross = 4;
using Quads = __m256i;
inline Quads weight_quads(Ints bytes) { return Quads(bytes); }
inline Quads input_quads(Ints bytes) { return Quads(bytes); }
inline Ints multiply_add(Ints sums, Quads w, Quads x) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(x), _mm256_sign_epi8(w, x));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}
#else
constexpr int kWeightOffset = 0, kQuadsAcross = kRegisters / 16;
using Shorts = int16_t __attribute__((vector_size(4 * kWidth)));
struct Quads {
  Shorts even, odd;
};
inline Quads weight_quads(Ints bytes) {
  return {(Shorts(bytes) & 0x7f) - (Shorts(bytes) & 0x80), Shorts(bytes) >> 8};
}
inline Quads input_quads(Ints bytes) { return weight_quads(bytes); }
inline Ints pair_products(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
  const Ints products = Ints(a * b);
  return (Ints(Pairs(products) << 16) >> 16) + (products >> 16);
#endif
}
inline Ints multiply_add(Ints sums, Quads w, Quads x) {
  return sums + pair_products(w.even, x.even) + pair_products(w.odd, x.odd);
}
#endif

}  // namespace
}  // namespace lapa2::cpu
