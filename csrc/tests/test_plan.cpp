#include <climits>

#include "harness.h"
#include "records.h"

using namespace lapa2;

namespace {

constexpr int kResident = 396;  // three blocks on each of an H100's 132 multiprocessors

Params shape(int rows, int heads, int kv_heads, int keys) {
  Params p{};
  p.rows = rows, p.heads = heads, p.kv_heads = kv_heads, p.keys = keys;
  p.queries = 1, p.size = 128;
  return p;
}

int splits(const Params& p) { return plan_for(p, kResident).own.least_splits.value(); }

}  // namespace

TEST(short_contexts_take_one_launch) {
  for (int keys : {0, 1, 512}) CHECK(splits(shape(1, 32, 8, keys)) == 1);
}

TEST(a_full_chip_is_not_split) { CHECK(splits(shape(64, 32, 8, 32768)) == 1); }

TEST(only_a_long_row_uses_the_spare_splits) {
  const Part part = plan_for(shape(32, 32, 8, 131072), kResident).own;
  const auto used = [&](int keys) {
    int count = 0;
    for (int i = 0; i < part.splits.value(); ++i) count += !split_range({0, keys}, part, i).empty();
    return count;
  };
  CHECK(used(500) == 1 && used(4096) == 1 && used(12000) == 3 && used(131072) == 8);
  CHECK(plan_for(shape(32, 32, 8, 4096), kResident).records == 1);
  CHECK(plan_for(shape(256, 32, 8, 131072), kResident).own.blocks <= 16 * kResident);
}

TEST(splits_fill_one_wave) {
  CHECK(splits(shape(1, 32, 8, 32768)) == 49);
  CHECK(splits(shape(8, 32, 8, 32768)) == 6);
  CHECK(splits(shape(1, 71, 1, 32768)) == 79);  // five tiles of vectors
}

TEST(splits_are_neither_tiny_nor_countless) {
  CHECK(splits(shape(1, 32, 8, 1024)) == 8);
  CHECK(splits(shape(1, 8, 1, 1 << 20)) == kMaxSplits);
}

TEST(ranges_cover_each_key_once) {
  for (int end : {22, 31, 32, 33, 1000, 32768, 1 << 30}) {
    for (int count = 1; count <= kMaxSplits; ++count) {
      for (const int begin : {0, 21}) {
        int covered = begin;
        const Part part =
            plan_with(shape(1, 8, 8, end), (count + 2) / 3, 0, count - (count + 2) / 3).own;
        for (int split = 0; split < count; ++split) {
          const KeyRange range = split_range({begin, end}, part, split);
          if (range.empty()) continue;
          CHECK(range.begin == covered && (split == 0 || range.begin % kTileKeys == 0));
          covered = range.end;
        }
        CHECK(covered == end);
      }
    }
  }
}

TEST(a_shared_prefix_has_blocks_for_all_its_rows) {
  Params p = shape(16, 32, 8, 2176);
  p.shared_keys = 2048, p.shared_rows = 16;
  const Plan plan = plan_for(p, kResident);
  CHECK(plan.shared.blocks == 8 * 4 * plan.shared.splits.value() && plan.own.blocks == 16 * 8);
  CHECK(plan.shared.blocks + plan.own.blocks <= 1.1 * kResident && plan.shared.splits.value() > 4);
}

TEST(one_split_needs_no_workspace) {
  Params p = shape(2, 32, 8, 4096);
  p.plan = plan_with(p, 1, 0);
  CHECK(workspace_floats(p) == 0);
  p.plan = plan_with(p, 3, 0);
  CHECK(workspace_floats(p) == 2 * 32 * 3 * (128 + 10));
}

TEST(floors_get_no_spare_splits) {
  Params p = shape(256, 32, 8, 131072);
  p.floor_count = 2, p.plan = plan_for(p, kResident);
  CHECK(p.plan.records == 3 && block_count(p) == 256 * 8 * (3 + 1 + 1));
  CHECK(workspace_floats(p) == 256 * 32 * (3 + 1 + 1) * (128 + 10));
  const Work last(p, {p.plan, static_cast<int>(block_count(p)) - 1});
  CHECK(last.pass == 2 && last.row == 255 && last.kv_head == 7 && last.record == 0);
}

TEST(divisors_are_exact) {
  for (const int d : {1, 2, 3, 7, 16, 48, 71, 528, 65535, 65537, 1 << 30, INT_MAX}) {
    for (const int x : {0, 1, d - 1, d, 1000003, INT_MAX / d * d - 1, INT_MAX / d * d, INT_MAX}) {
      CHECK(x / Divisor(d) == x / d && x % Divisor(d) == x % d);
    }
  }
}

int main(int argc, char** argv) { return testing::run(argc, argv); }
