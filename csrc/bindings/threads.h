// torch's own threads, so that torch.set_num_threads holds and two pools never compete.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "cpu/launch.h"

namespace lapa2 {

inline cpu::Threads torch_threads() {
  const auto run = [](int n, const std::function<void()>& work) {
    torch::stable::parallel_for(0, n, 1, [&](int64_t, int64_t) { work(); });
  };
  return {static_cast<int>(torch::stable::get_num_threads()), run};
}

}  // namespace lapa2
