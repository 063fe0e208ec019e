// Host models of the wrappers in kernels/ptx.cuh, after the PTX ISA's sections on cp.async,
// ldmatrix and "Matrix Fragments for mma.m16n8k16 with floating point type".
#pragma once

#include <cstring>

#include "cuda_model.h"

namespace lapa2 {
namespace model {

inline void require_chunk(const void* pointer, bool in_shared_memory) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) emulator::fail("a 16-byte access is misaligned");
  if (emulator::is_shared(pointer, 16) != in_shared_memory) {
    emulator::fail("an address is in the wrong memory space");
  }
}

inline void load_matrices(uint32_t (&m)[4], const void* row, bool transposed) {
  require_chunk(row, true);
  const auto offset = static_cast<const unsigned char*>(row) - shared_memory();
  const auto& rows = emulator::exchange(transposed ? "ldmatrix.trans" : "ldmatrix",
                                        {static_cast<uint32_t>(offset)});
  const int lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t pair[2];
    for (int i = 0; i < 2; ++i) {
      int r = lane / 4, c = lane % 4 * 2 + i;
      if (transposed) std::swap(r, c);
      std::memcpy(&pair[i], shared_memory() + rows[8 * matrix + r][0] + 2 * c, 2);
    }
    m[matrix] = pair[0] | uint32_t{pair[1]} << 16;
  }
}

}  // namespace model

// The target turns to NaN at once and the data lands only at the wait, so a wrong wait count, or a
// stage that is refilled too early, shows in the result.
inline void copy_async(void* target, const void* source, unsigned live) {
  model::require_chunk(target, true);
  // A source that is ignored may point anywhere, even at the heap block that is shared memory here.
  model::require_chunk(source, !live && emulator::is_shared(source, 16));
  std::memset(target, 0xff, 16);
  emulator::current().uncommitted.push_back({target, live ? source : nullptr});
}

inline void commit_copies() {
  auto& thread = emulator::current();
  thread.committed.emplace_back().swap(thread.uncommitted);
}

template <int kPending>
void wait_for_copies() {
  for (auto& groups = emulator::current().committed; groups.size() > kPending; groups.pop_front()) {
    for (const auto& [target, source] : groups.front()) {
      source ? std::memcpy(target, source, 16) : std::memset(target, 0, 16);
    }
  }
}

inline void load_matrices(uint32_t (&m)[4], const void* row) {
  model::load_matrices(m, row, false);
}

inline void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  model::load_matrices(m, row, true);
}

template <class T>
void mma(T, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const auto& lanes = emulator::exchange("mma.sync", {a[0], a[1], a[2], a[3], b0, b1});
  const int lane = threadIdx.x % 32;
  for (int k = 0; k < 16; ++k) {
    // Of a row of a or a column of b, element k lies in one of four consecutive lanes.
    const auto element = [&](int quad, int slot) {
      return widen(T{static_cast<uint16_t>(lanes[4 * quad + k % 8 / 2][slot] >> k % 2 * 16)});
    };
    const float upper = element(lane / 4, k / 8 * 2), lower = element(lane / 4, k / 8 * 2 + 1);
    for (int i = 0; i < 2; ++i) {
      const float b = element(lane % 4 * 2 + i, 4 + k / 8);
      c[i] += upper * b;
      c[2 + i] += lower * b;
    }
  }
}

template <class T>
uint32_t pack(T, float low, float high) {
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
}

inline float fast_exp(float x) { return x < -87.33f ? 0 : std::exp(x); }

template <class T>
float unpack(T x) {
  return widen(x);
}

// Here a kernel ends before the next one starts.
inline void start_next_kernel() {}
inline void wait_for_previous_kernel() {}

}  // namespace lapa2
