// The launch plan: how a call is cut into blocks. Integer arithmetic that runs anywhere.
//
// The keys are cut in two ways. Those that several rows share form one part, which blocks read for
// the vectors of all these rows, and each row's own form another. Each part is cut into splits.
// For each floor, the whole plan runs once more on that span's keys alone: a "pass".
#pragma once

#include <algorithm>

#include "params.h"

namespace lapa2 {

constexpr int kTileVectors = 16;  // M of the m16n8k16 product
constexpr int kTileKeys = 16;     // its K, when the weights meet the values

// A shorter split spends more on filling its pipeline and on its merge than on reading keys.
constexpr int kMinSplitKeys = 128;
// Up to here a row is read in about the time that the merge kernel's launch would take.
constexpr int kSingleLaunchKeys = 512;
constexpr int kMaxSplits = 128;
// A long row among short ones would keep one block a head busy while the chip idles. So each row
// has spare splits, and the device uses one for every so many keys. An unused one costs a block
// that ends at once, and its empty records.
constexpr int kLongSplitKeys = 4096;
constexpr int kMaxLongSplits = 8;
constexpr int kMaxWaves = 16;

LAPA2_HOST_DEVICE constexpr int ceil_div(int a, int b) { return a / b + (a % b != 0); }

// A span query takes the tile's row that lies 8 below its vector's, and so costs no product.
LAPA2_HOST_DEVICE inline int vectors_per_tile(const Params& p) {
  return p.span_q.data ? kTileVectors / 2 : kTileVectors;
}

inline Part cut(const Params& p, KeyRange keys, int rows, int splits, int least_splits) {
  const int vectors = rows * p.vectors_per_kv_head();
  const int tiles = ceil_div(vectors, vectors_per_tile(p));
  const int blocks = p.rows / rows * p.kv_heads * tiles * splits;
  return {keys, rows, vectors, tiles, splits, least_splits, blocks};
}

// The call must have at least one vector.
inline Plan plan_with(const Params& p, int splits, int shared_splits, int spare_splits = 0) {
  const Part shared = p.shared_keys
                          ? cut(p, {0, p.shared_keys}, p.shared_rows, shared_splits, shared_splits)
                          : Part{};
  const Part own = cut(p, {p.shared_keys, p.keys}, 1, splits + spare_splits, splits);
  const Part in_floors = cut(p, own.keys, 1, splits, splits);
  const int records = splits + (p.shared_keys ? shared_splits : 0);
  return {shared,
          own,
          in_floors,
          records + spare_splits,
          records,
          shared.blocks + in_floors.blocks,
          p.queries,
          p.heads,
          p.kv_heads,
          p.group(),
          p.block_table ? p.block_size : 1};
}

// Splits of about one width, as many as fit in one wave of `resident_blocks`. This sees the cache's
// capacity, never `kv_len`, so one plan (and one captured graph) serves every length.
inline Plan plan_for(const Params& p, int resident_blocks) {
  const Plan whole = plan_with(p, 1, 1);
  const int own_keys = p.keys - p.shared_keys;
  const int64_t work =
      int64_t{whole.own.blocks} * own_keys + int64_t{whole.shared.blocks} * p.shared_keys;
  const auto splits_of = [&](int keys) {
    int64_t splits = keys ? int64_t{resident_blocks} * keys / work : 1;
    if (splits > keys / kMinSplitKeys) splits = keys / kMinSplitKeys;
    if (splits > kMaxSplits) splits = kMaxSplits;
    return splits < 1 ? 1 : static_cast<int>(splits);
  };
  const bool is_short = p.keys <= kSingleLaunchKeys && !p.shared_keys && !p.floor_count;
  const int splits = is_short ? 1 : splits_of(own_keys);
  const int for_long_rows = std::min(
      {own_keys / kLongSplitKeys, kMaxLongSplits, kMaxWaves * resident_blocks / whole.own.blocks});
  return plan_with(p, splits, splits_of(p.shared_keys), std::max(for_long_rows - splits, 0));
}

inline int64_t block_count(const Params& p) {
  const int64_t in_floors = int64_t{p.floor_count} * p.plan.floor_blocks.value();
  return p.plan.shared.blocks + p.plan.own.blocks + in_floors;
}

// Otherwise a block has its vectors to itself, and writes their output.
LAPA2_HOST_DEVICE inline bool needs_merge(const Params& p) {
  return p.floor_count > 0 || p.plan.records > 1;
}

// A captured step has room for floors whether its requests have any or not. The records of a floor
// that a vector lacks need not be written, and are never read.
LAPA2_HOST_DEVICE inline bool has_pass(const Params& p, Vector x, int pass) {
  return pass == 0 || p.floor_of(x, pass - 1).boost != 0;
}

LAPA2_HOST_DEVICE inline int tile_start(int key) { return key & -kTileKeys; }

// One split of the keys that the device found. Splits meet at whole tiles. Late ones may be empty.
LAPA2_HOST_DEVICE inline KeyRange split_range(KeyRange keys, const Part& part, int split) {
  if (keys.empty()) return {0, 0};
  const int first = tile_start(keys.begin), last = keys.end - first - 1;
  const int narrowest = last / part.splits, widest = last / part.least_splits;
  const int wanted = widest < kLongSplitKeys ? widest : kLongSplitKeys - 1;
  const int width = tile_start(wanted > narrowest ? wanted : narrowest) + kTileKeys;
  const int begin = first + split * width;
  return begin < keys.end ? keys.within({begin, begin + width}) : KeyRange{0, 0};
}

// A block's pass, and its number in that.
struct BlockIndex {
  int pass = 0, number;

  LAPA2_HOST_DEVICE BlockIndex(const Plan& plan, int block) : number(block) {
    const int later = block - plan.shared.blocks - plan.own.blocks;
    if (later >= 0) pass = 1 + later / plan.floor_blocks, number = later % plan.floor_blocks;
  }

  LAPA2_HOST_DEVICE const Part& own_part(const Plan& plan) const {
    return pass ? plan.own_in_floors : plan.own;
  }
};

// What one block owns: a split of a part, for up to 16 vectors that read one KV head.
struct Work {
  const Part& part;
  int row;  // whose keys are read: the first of those that share them
  int kv_head, pass, split;
  int record;          // which of a vector's records in this pass it writes
  int first, vectors;  // among the KV head's vectors, from `row` on

  // Vector tiles vary fastest, so that blocks which read the same keys meet in the L2 cache.
  LAPA2_HOST_DEVICE Work(const Params& p, BlockIndex index)
      : part(index.number < p.plan.shared.blocks ? p.plan.shared : index.own_part(p.plan)),
        pass(index.pass) {
    const bool is_own = index.number >= p.plan.shared.blocks;
    const int block = index.number - (is_own ? p.plan.shared.blocks : 0);
    const int most = vectors_per_tile(p);
    first = block % part.tiles * most;
    vectors = part.vectors - first < most ? part.vectors - first : most;
    kv_head = block / part.tiles % p.plan.kv_heads;
    const int rest = block / part.tiles / p.plan.kv_heads;
    split = rest % part.splits;
    row = rest / part.splits * part.rows;
    record = is_own ? split : index.own_part(p.plan).splits.value() + split;
  }

  LAPA2_HOST_DEVICE Vector vector(const Params& p, int i) const {
    const int head = (first + i) / p.plan.queries;
    return {row + head / p.plan.group, kv_head * p.plan.group.value() + head % p.plan.group,
            (first + i) % p.plan.queries};
  }

  // The keys that a vector attends to in this part and pass. The block splits the hull of these.
  LAPA2_HOST_DEVICE KeyRange keys_of(const Params& p, Vector x) const {
    const KeyRange keys = p.causal_range(x).within(part.keys);
    if (pass == 0) return keys;
    return has_pass(p, x, pass) ? keys.within(p.span(x.row, pass - 1)) : KeyRange{};
  }
};

}  // namespace lapa2
