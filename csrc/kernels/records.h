// Partial results, and the part that floors play when they are merged.
#pragma once

#include <cmath>

#include "plan.h"

namespace lapa2 {

// A partial result is one record of floats. Every field after the first is a sum of terms weighted
// by exp(logit - max), so all of them merge by one rule. Where the sum is 0, the later fields may
// be unwritten.
constexpr int kRecordMax = 0;
constexpr int kRecordSum = 1;
constexpr int kRecordSpans = 2;
constexpr int kRecordOut = kRecordSpans + kMaxSpans;

// A record's max may lie this far below its highest logit, so most keys need no rescaling. The
// weights then stay below 256, which float16 holds.
constexpr float kMaxSlack = 5.5f;

constexpr float kGateEpsilon = 1e-6f;  // under the root of the mean square
constexpr float kMaxFloorBias = 60;    // a share of 0 asks for an infinite one

LAPA2_HOST_DEVICE inline int record_floats(const Params& p) { return kRecordOut + p.size; }

LAPA2_HOST_DEVICE inline int records_in(const Params& p, int pass) {
  return pass ? p.plan.floor_records : p.plan.records;
}

// Of one vector, in the passes before this one.
LAPA2_HOST_DEVICE inline int records_before(const Params& p, int pass) {
  return pass ? p.plan.records + (pass - 1) * p.plan.floor_records : 0;
}

inline int64_t workspace_floats(const Params& p) {
  return needs_merge(p) ? p.vectors() * records_before(p, 1 + p.floor_count) * record_floats(p) : 0;
}

// The workspace is [vectors, the records of each pass in turn, record_floats].
LAPA2_HOST_DEVICE inline float* record_at(const Params& p, int64_t vector, int pass, int record) {
  const int64_t first = vector * records_before(p, 1 + p.floor_count) + records_before(p, pass);
  return p.workspace + (first + record) * record_floats(p);
}

// A further bias b multiplies a span's weights by e^b. So the result is the one over all keys, plus
// e^b - 1 times the one over the span alone. This returns that factor.
LAPA2_HOST_DEVICE inline float floor_gain(const Params& p, Vector x, int span, float share) {
  const Floor floor = p.floor_of(x, span);
  const float bias = fmaxf(fminf(logf(floor.share / share), floor.most), 0.f) * floor.boost;
  return expm1f(fmaxf(fminf(bias, kMaxFloorBias), -kMaxFloorBias));
}

}  // namespace lapa2
