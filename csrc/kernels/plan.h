// The launch plan: how a call is cut into blocks. Integer arithmetic that runs anywhere.
#pragma once

#include "params.h"

namespace lapa2 {

constexpr int kTileVectors = 16;  // M of the m16n8k16 product
constexpr int kTileKeys = 16;     // its K, when the weights meet the values

// A shorter split spends more on filling its pipeline and on its merge than on reading keys.
constexpr int kMinSplitKeys = 256;
// Up to here a row is read in about the time that the merge kernel's launch would take.
constexpr int kSingleLaunchKeys = 512;
constexpr int kMaxSplits = 128;

// A partial result is one record of floats. Every field after the first is a sum of terms
// weighted by exp(logit - max), so all of them merge by one rule.
constexpr int kRecordMax = 0;
constexpr int kRecordSum = 1;
constexpr int kRecordSpans = 2;
constexpr int kRecordOut = kRecordSpans + kMaxSpans;

LAPA2_HOST_DEVICE constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }

LAPA2_HOST_DEVICE inline int vector_tiles(const Params& p) {
  return ceil_div(p.vectors_per_kv_head(), kTileVectors);
}

inline int64_t blocks_per_split(const Params& p) {
  return int64_t{p.rows} * p.kv_heads * vector_tiles(p);
}

// As many splits as fit in one wave of `resident_blocks`. This sees the cache's capacity, never
// `kv_len`, so one plan (and one captured graph) serves every length.
inline int plan_splits(const Params& p, int resident_blocks) {
  if (p.keys <= kSingleLaunchKeys) return 1;
  int64_t splits = resident_blocks / blocks_per_split(p);
  if (splits > p.keys / kMinSplitKeys) splits = p.keys / kMinSplitKeys;
  if (splits > kMaxSplits) splits = kMaxSplits;
  return splits < 1 ? 1 : static_cast<int>(splits);
}

// What one block owns.
struct Work {
  int row, kv_head, split;
  int first_vector, vectors;  // among the KV head's

  // Vector tiles vary fastest, so that blocks which read the same keys meet in the L2 cache.
  LAPA2_HOST_DEVICE Work(const Params& p, int block, int split) : split(split) {
    const int tiles = vector_tiles(p);
    row = block / tiles / p.kv_heads;
    kv_head = block / tiles % p.kv_heads;
    first_vector = block % tiles * kTileVectors;
    const int left = p.vectors_per_kv_head() - first_vector;
    vectors = left < kTileVectors ? left : kTileVectors;
  }
};

struct KeyRange {
  int begin, end;
};

// The keys of one split, given the length that the device read. Late splits may be empty.
LAPA2_HOST_DEVICE inline KeyRange split_range(int length, int splits, int split) {
  const int64_t width = int64_t{ceil_div(ceil_div(length, splits), kTileKeys)} * kTileKeys;
  const int64_t begin = split * width, end = begin + width;
  return {static_cast<int>(begin < length ? begin : length),
          static_cast<int>(end < length ? end : length)};
}

// One record for each vector and split. A single split writes the output itself.
inline int64_t workspace_floats(const Params& p) {
  return p.splits == 1 ? 0 : p.vectors() * p.splits * (kRecordOut + p.size);
}

}  // namespace lapa2
