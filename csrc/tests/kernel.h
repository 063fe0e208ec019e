// The kernel that a test is built for: the CPU's, or CUDA's on a GPU or the emulator.
#pragma once

#include "target.h"

#ifdef LAPA2_TEST_CPU

#include <thread>
#include <vector>

#include "cpu/launch.h"

namespace testing {

constexpr int kThreads = 3;
inline lapa2::cpu::Isa isa = lapa2::cpu::isas().back();

inline void on_new_threads(int n, const std::function<void()>& work) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < n; ++i) threads.emplace_back(work);
}

inline lapa2::Plan chosen_plan(const lapa2::Params& p) {
  return lapa2::cpu::choose_plan(p, kThreads);
}
inline void run_kernel(const lapa2::Params& p) {
  lapa2::cpu::run_attention(p, {kThreads, on_new_threads}, isa);
}

template <class Body>
void for_each_variant(Body&& body) {
  for (const auto& choice : lapa2::cpu::isas()) {
    isa = choice;
    body();
  }
}

}  // namespace testing

#else

#include "launch.h"
#include "platform.cuh"

namespace testing {

inline lapa2::Plan chosen_plan(const lapa2::Params& p) { return lapa2::choose_plan(p); }
inline void run_kernel(lapa2::Params p) {
  const auto move = [](auto&... pointers) { ((pointers = on_target(pointers)), ...); };
  move(p.q.data, p.k.data, p.v.data, p.spans, p.bias.data, p.key_mask, p.kv_start, p.kv_len);
  move(p.gain.data, p.span_q.data, p.span_q_mask, p.sinks, p.block_table, p.floors);
  move(p.gate_weights, p.gate_inputs, p.gate_gains, p.out, p.share, p.workspace);
  launch_on_target([&] { lapa2::launch_attention(p, nullptr); });
}

template <class Body>
void for_each_variant(Body&& body) {
#ifdef LAPA2_EMULATED
  using emulator::Order;
  for (const Order order : {Order::kForward, Order::kReverse, Order::kShuffled}) {
    emulator::set_order(order);
    body();
  }
#else
  body();
#endif
}

}  // namespace testing

#endif
