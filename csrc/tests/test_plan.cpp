#include <climits>

#include "harness.h"
#include "plan.h"

using namespace lapa2;

namespace {

constexpr int kResident = 396;  // three blocks on each of an H100's 132 multiprocessors

Params shape(int rows, int heads, int kv_heads, int keys) {
  Params p{};
  p.rows = rows, p.heads = heads, p.kv_heads = kv_heads, p.keys = keys;
  p.queries = 1, p.size = 128;
  return p;
}

}  // namespace

TEST(short_contexts_take_one_launch) {
  for (int keys : {0, 1, 512}) CHECK(plan_splits(shape(1, 32, 8, keys), kResident) == 1);
}

TEST(a_full_chip_is_not_split) { CHECK(plan_splits(shape(64, 32, 8, 32768), kResident) == 1); }

TEST(splits_fill_one_wave) {
  CHECK(plan_splits(shape(1, 32, 8, 32768), kResident) == 49);
  CHECK(plan_splits(shape(8, 32, 8, 32768), kResident) == 6);
  CHECK(plan_splits(shape(1, 71, 1, 32768), kResident) == 79);  // five tiles of vectors
}

TEST(splits_are_neither_tiny_nor_countless) {
  CHECK(plan_splits(shape(1, 32, 8, 1024), kResident) == 4);
  CHECK(plan_splits(shape(1, 8, 1, 1 << 20), kResident) == kMaxSplits);
}

TEST(ranges_cover_each_key_once) {
  for (int length : {0, 1, 15, 16, 17, 1000, 32768, INT_MAX}) {
    for (int splits = 1; splits <= kMaxSplits; ++splits) {
      int covered = 0;
      for (int split = 0; split < splits; ++split) {
        const KeyRange range = split_range(length, splits, split);
        CHECK(range.begin == covered && range.begin <= range.end);
        CHECK(range.begin % kTileKeys == 0 || range.begin == length);
        covered = range.end;
      }
      CHECK(covered == length);
    }
  }
}

TEST(one_split_needs_no_workspace) {
  Params p = shape(2, 32, 8, 4096);
  p.splits = 1;
  CHECK(workspace_floats(p) == 0);
  p.splits = 3;
  CHECK(workspace_floats(p) == 2 * 32 * 3 * (128 + 10));
}

int main(int argc, char** argv) { return testing::run(argc, argv); }
