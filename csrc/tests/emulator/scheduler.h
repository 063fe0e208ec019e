// Runs a CUDA grid on the CPU: one block at a time, and one fiber for each thread.
//
// A warp runs alone until its next block-wide barrier, and a lane alone until its warp's next
// collective. No real schedule is more lopsided, so a missing barrier gives a wrong result.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

namespace emulator {

struct Index {
  unsigned x, y;
  Index(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

// The order in which the blocks of a grid, the warps of a block and the lanes of a warp run.
enum class Order { kForward, kReverse, kShuffled };
void set_order(Order order);

// Shared memory is a heap block of exactly `shared_bytes`, filled with NaN for each block.
void run_grid(Index grid, int threads, int shared_bytes, const std::function<void()>& kernel);

// The rest is called from inside a kernel.

struct AsyncCopy {
  void* target;
  const void* source;  // null for a zero fill
};

struct ThreadState {
  Index thread, block;
  std::vector<AsyncCopy> uncommitted;
  std::deque<std::vector<AsyncCopy>> committed;
};

ThreadState& current();
unsigned char* shared_bytes();
bool is_shared(const void* pointer, size_t bytes);

[[noreturn]] void fail(const char* reason);

void block_barrier();

// Waits until all 32 lanes have called with the same `instruction`, and returns what each gave.
using Operands = std::array<uint32_t, 6>;
const std::array<Operands, 32>& exchange(const char* instruction, const Operands& own);

}  // namespace emulator
