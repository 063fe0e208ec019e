// A task is what a block is on the GPU: one split of one row's keys, for one KV head and up to 16
// of its vectors. task.cpp is compiled once for each of these namespaces.
#pragma once

#include "plan.h"

namespace lapa2::cpu {

// Each writes one record (see plan.h) for each of the task's vectors, `stride` floats apart.
namespace portable {
void run_task(const Params& p, const Work& work, float* records, int64_t stride);
}
namespace avx2 {
void run_task(const Params& p, const Work& work, float* records, int64_t stride);
}

}  // namespace lapa2::cpu
