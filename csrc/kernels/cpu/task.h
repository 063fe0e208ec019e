// One thread's piece of work. task.cpp and linear.cpp are compiled once for each namespace.
//
// run_task does what a block does on the GPU: one split of one row's keys, for one KV head and up
// to 16 of its vectors. It writes one record (see plan.h) for each vector, `stride` floats apart.
// run_linear_task computes a range of the outputs, for all rows.
#pragma once

#include "cpu/launch.h"
#include "plan.h"

namespace lapa2::cpu {

namespace portable {
void run_task(const Params& p, const Work& work, float* records, int64_t stride);
void run_linear_task(const Linear& p, int begin, int end);
}  // namespace portable
namespace avx2 {
void run_task(const Params& p, const Work& work, float* records, int64_t stride);
void run_linear_task(const Linear& p, int begin, int end);
}  // namespace avx2

}  // namespace lapa2::cpu
