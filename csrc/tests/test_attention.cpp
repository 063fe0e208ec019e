// The attention kernels against float64, over the cases that broke other decode kernels.
#include <climits>

#include "kernel.h"
#include "problem.h"

using namespace testing;

namespace {

// The output and the workspace start as NaN, so nothing may count on what they held.
template <class T>
void run(Problem<T>& problem) {
  Params& p = problem.p;
  p.plan = problem.splits ? plan_with(p, problem.splits, problem.splits) : chosen_plan(p);
  Buffer<float> workspace(workspace_floats(p));
  p.workspace = workspace.data();
  workspace.fill_with_nan();
  problem.out.fill_with_nan();
  problem.share.fill_with_nan();
  run_kernel(p);
}

template <class Body>
void for_each_dtype(Body&& body) {
  for (DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) visit_dtype(dtype, body);
}

// `adjust` may rewrite the random inputs first.
template <class Adjust>
void check(const Case& c, Adjust&& adjust) {
  for_each_dtype([&](auto element) {
    Problem<decltype(element)> problem(c);
    adjust(problem, element);
    problem.poison_dead_slots();
    for_each_variant([&] {
      run(problem);
      problem.expect_oracle();
    });
  });
}

void check(const Case& c) {
  check(c, [](auto&, auto) {});
}

void check_whole_and_split(Case c) {
  for (int splits : {1, 3}) {
    c.splits = splits;
    check(c);
  }
}

}  // namespace

TEST(one_split_and_several) { check_whole_and_split({}); }

TEST(splits_by_the_plan) {
  Case c;
  c.rows = 1, c.keys = 1100;
  c.spans = {{0, 5}, {250, 600}};
  Problem<BFloat16> problem(c);
  CHECK(chosen_plan(problem.p).records > 1);
  check(c);
}

TEST(more_splits_than_lanes) {
  Case c;
  c.rows = 1, c.keys = 640, c.splits = 40;
  check(c);
}

TEST(head_sizes) {
  for (int size : {3, 8, 40, 64, 72, 96, 128, 200, 256}) {
    Case c;
    c.rows = 1, c.keys = 130, c.size = size;
    check_whole_and_split(c);
  }
}

TEST(group_sizes) {
  for (int group : {1, 2, 3, 4, 5, 6, 7, 8, 16, 17, 71}) {
    Case c;
    c.rows = 1, c.kv_heads = 2, c.keys = 40, c.group = group, c.splits = 1 + group % 2;
    check(c);
  }
}

TEST(lengths_around_tile_edges) {
  Case c;
  c.kv_len = {1, 15, 16, 17, 63, 64, 65, 129};
  c.rows = 8;
  check(c);
}

TEST(length_one_with_eight_splits) {
  Case c;
  c.kv_len = {1, 1}, c.splits = 8;
  check(c);
}

TEST(padding_over_whole_splits) {
  Case c;
  c.keys = 260, c.splits = 4;
  c.spans = {{200, 210}};
  c.key_mask = [](int row, int key) { return key >= 170 + row; };
  check(c);
}

TEST(holes_in_the_mask_and_an_unused_tail) {
  Case c;
  c.kv_len = {97, 140};
  c.key_mask = [](int row, int key) { return (key * 7 + row) % 5 > 1; };
  check_whole_and_split(c);
}

TEST(empty_rows_are_zero) {
  Case c;
  c.rows = 3, c.kv_len = {0, 150, 150};
  c.key_mask = [](int row, int) { return row != 2; };
  check_whole_and_split(c);
  c.sinks = true;
  check_whole_and_split(c);
}

TEST(logits_near_minus_1e5) {
  Case c;
  c.scale = 1, c.splits = 2;
  // Whole numbers, so that float32 holds each logit exactly: -102400 plus a small integer.
  check(c, [](auto& problem, auto element) {
    using T = decltype(element);
    const Params& p = problem.p;
    for (const auto& [view, count, first] :
         {std::tuple{p.q, p.vectors(), 320.f}, std::tuple{p.k, int64_t{p.rows} * p.keys, -320.f}}) {
      T* data = problem.at(view, 0, 0, 0);
      for (int64_t i = 0; i < count * p.size; ++i) {
        const float small = i % p.size < 3 ? std::round(widen(data[i])) : 0;
        data[i] = narrow<T>(i % p.size == 0 ? first : small);
      }
    }
    for (size_t i = 0; i < problem.bias.size(); ++i) problem.bias[i] = std::round(problem.bias[i]);
  });
}

TEST(no_span_and_four_odd_ones) {
  Case c;
  c.spans = {};
  check(c);
  c.spans = {{-5, 3}, {9, 9}, {30, 20}, {140, INT_MAX - 1}};
  check_whole_and_split(c);
}

TEST(eight_spans_that_overlap) {
  Case c;
  c.kv_heads = 2, c.group = 3, c.queries = 7;
  c.spans = {{0, 3}, {2, 40}, {15, 17}, {16, 32}, {31, 33}, {70, 140}, {90, 91}, {1, 149}};
  check_whole_and_split(c);
}

TEST(extreme_biases) {
  for (float bias : {-INFINITY, -200.f, 60.f}) {
    check({}, [&](auto& problem, auto) { problem.bias[0] = bias; });
  }
}

TEST(lengths_out_of_range_are_clamped) {
  Case c;
  c.kv_len = {-3, 1000};
  check(c);
}

TEST(softcap_and_sinks) {
  Case c;
  c.kv_heads = 2, c.softcap = 3, c.sinks = true;
  check_whole_and_split(c);
}

TEST(several_queries_are_causal) {
  Case c;
  c.rows = 3, c.group = 3, c.queries = 7, c.keys = 70, c.kv_len = {70, 35, 4}, c.sinks = true;
  check_whole_and_split(c);
}

TEST(views) {
  for (Layout layout : {Layout::kTransposed, Layout::kSliced, Layout::kMisaligned}) {
    Case c;
    c.kv_heads = 2, c.queries = 2, c.kv_len = {150, 41}, c.layout = layout;
    check(c);
  }
}

#ifndef __CUDACC__  // there the Python tests have it, and need no copy of 8 GB
TEST(row_stride_of_2_to_the_30) {
  Case c;
  c.rows = 3, c.keys = 40, c.layout = Layout::kFarRows;
  check(c);
}
#endif

TEST(long_stretches_inside_and_between_spans) {
  Case c;
  c.rows = 1, c.group = 3, c.queries = 3, c.keys = 700, c.splits = 1;
  c.spans = {{16, 320}, {100, 500}};
  check(c);
  check(c, [](auto& problem, auto) { problem.bias[0] = -INFINITY, problem.bias[3] = 40; });
}

// float16 cannot hold the weights of these unless the max keeps up.
TEST(logits_that_keep_rising) {
  Case c;
  c.rows = 1, c.keys = 400, c.splits = 1, c.scale = 1, c.spans = {};
  for (const float slope : {0.0625f, 0.25f}) {
    check(c, [&](auto& problem, auto element) {
      using T = decltype(element);
      for (int i = 0; i < c.group * c.size; ++i) {
        problem.at(problem.p.q, 0, 0, 0)[i] = narrow<T>(i % c.size == 0);
      }
      for (int key = 0; key < c.keys; ++key) {
        problem.at(problem.p.k, 0, 0, key)[0] = narrow<T>(slope * key);
      }
    });
  }
}

TEST(keys_before_the_start_are_not_read) {
  Case c;
  c.rows = 6, c.queries = 2, c.kv_start = {0, 3, 16, 97, 149, INT_MAX};
  check_whole_and_split(c);
  c.kv_start = {-4, 20, 20, 50, 70, 70}, c.kv_len = {9, 20, 21, 140, 30, 150};
  check_whole_and_split(c);
}

TEST(each_query_has_its_own_window) {
  Case c;
  c.queries = 5, c.window = 100, c.kv_len = {150, 102};
  check_whole_and_split(c);
}

TEST(paged_caches) {
  for (const Layout layout : {Layout::kContiguous, Layout::kTransposed, Layout::kMisaligned}) {
    Case c;
    c.kv_heads = 2, c.keys = 192, c.kv_start = {0, 21}, c.kv_len = {192, 163}, c.layout = layout;
    c.block_size = layout == Layout::kContiguous ? 16 : 48;
    c.key_mask = [](int row, int key) { return key != 100 + row; };
    check_whole_and_split(c);
  }
}

TEST(a_block_outside_the_pool_holds_no_key) {
  Case c;
  c.keys = 160, c.block_size = 16, c.kv_len = {160, 100}, c.gates = 1, c.splits = 2;
  check(c, [](auto& problem, auto) {
    int i = 0;
    for (const int block : {-1, problem.p.pool, INT_MAX, INT_MIN})
      problem.block_table[i++ * 3] = block;
  });
}

TEST(a_shared_prefix_is_read_from_one_row) {
  Case c;
  c.rows = 6, c.kv_heads = 2, c.group = 3, c.queries = 2, c.keys = 240;
  c.shared_keys = 176, c.shared_rows = 3;
  c.kv_start = {0, 0, 70, 180, 5, 5}, c.kv_len = {0, 240, 200, 230, 100, 177};
  c.spans = {{1, 4}, {30, 190}};
  c.key_mask = [](int row, int key) { return key != 9 + row / 3 && key != 180 + row; };
  check_whole_and_split(c);
  c.block_size = 16, c.shared_rows = 6, c.key_mask = {};
  check(c);
}

TEST(floors) {
  Case c;
  c.rows = 3, c.queries = 2, c.floors = 2, c.sinks = true, c.kv_len = {150, 50, 0};
  c.spans = {{1, 4}, {60, 130}, {2, 70}};
  check_whole_and_split(c);
}

TEST(gates) {
  for (int size : {20, 256}) {
    Case c;
    c.rows = 3, c.kv_heads = 2, c.queries = 2, c.keys = 50, c.size = size, c.gates = 3;
    c.kv_len = {50, 1, 40};
    c.key_mask = [](int, int key) { return key != 39; };
    check(c);
  }
}

TEST(gains_on_the_values) {
  Case c;
  c.group = 3, c.queries = 3, c.keys = 500, c.gains = true;
  c.spans = {{16, 320}, {100, 400}, {3, 5}};
  check_whole_and_split(c);
  for (const float gain : {0.f, -0.5f, 1e-30f}) {  // these have no use for a logarithm
    check(c, [&](auto& problem, auto) { problem.gain[0] = gain; });
  }
}

TEST(a_second_query_for_some_spans) {
  for (const int group : {1, 8, 11}) {
    Case c;
    c.group = group, c.keys = 400, c.sinks = true, c.span_q = {0, 2};
    c.spans = {{3, 210}, {100, 300}, {290, 292}};
    check_whole_and_split(c);
  }
  Case c;
  c.spans = {{-1, 200}}, c.span_q = {0};  // which leaves q no key
  check(c);
}

TEST(everything_at_once) {
  Case c;
  c.rows = 4, c.group = 5, c.keys = 320, c.block_size = 32, c.shared_keys = 272, c.shared_rows = 4;
  c.kv_start = {0, 2, 0, 40}, c.kv_len = {320, 300, 273, 290};
  c.spans = {{1, 140}, {260, 280}, {100, 300}}, c.floors = 2, c.gates = 2, c.sinks = true;
  check(c);
  c.gains = true, c.span_q = {0, 1};
  check(c);
}

// What replaying a CUDA graph does: the same launch, after the length and bias changed in memory.
TEST(one_launch_follows_the_length_and_bias) {
  Case c;
  c.rows = 1, c.keys = 2048, c.kv_len = {100};
  Problem<BFloat16> problem(c);
  run(problem);
  problem.expect_oracle();
  problem.kv_len[0] = 2000;
  problem.bias[0] += 3;
  run(problem);
  problem.expect_oracle();
}

TEST(a_row_has_the_same_bits_alone_and_in_a_batch) {
  Case c;
  c.rows = 20, c.keys = 200, c.splits = 2;
  for_each_dtype([&](auto element) {
    using T = decltype(element);
    Problem<T> problem(c);
    run(problem);
    const std::vector<T> batched(problem.out.data(), problem.out.data() + c.group * c.size);
    problem.p.rows = 1;
    run(problem);
    problem.expect_oracle();
    CHECK(std::memcmp(batched.data(), problem.out.data(), batched.size() * sizeof(T)) == 0);
  });
}

TEST(nan_in_a_visible_key_reaches_the_output) {
  Problem<float> problem({});
  problem.at(problem.p.k, 0, 0, 77)[0] = NAN;
  run(problem);
  CHECK(std::isnan(problem.out[0]));
}

TEST(the_comparison_rejects_nan) {
  CHECK(is_close(1, 1.05, 0.1));
  CHECK(!is_close(NAN, 1, 1e9) && !is_close(1, NAN, 1e9) && !is_close(NAN, NAN, 1e9));
}

int main(int argc, char** argv) { return run_on_target(argc, argv); }
