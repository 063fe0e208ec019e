// The host's entry to the CPU kernel.
#pragma once

#include <functional>

#include "params.h"

namespace lapa2::cpu {

enum class Isa { kPortable, kAvx2 };

// The best that both this build and this processor have.
Isa best_isa();

// The caller's threads. `run(n, work)` calls `work` on up to n of them, and waits for all.
struct Threads {
  int count;
  void (*run)(int n, const std::function<void()>& work);
};

// The value for `p.splits` that keeps every thread busy. The call must have at least one vector.
int choose_splits(const Params& p, int threads);

void run_attention(const Params& p, const Threads& threads, Isa isa = best_isa());

}  // namespace lapa2::cpu
