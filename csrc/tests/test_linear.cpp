// The CPU's thin matrix product against float64.
#include <algorithm>
#include <random>

#include "kernel.h"

using namespace testing;
using lapa2::cpu::Linear;

namespace {

std::vector<float> random_floats(size_t count) {
  static std::mt19937 random;
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<float> multiply(Linear p) {
  std::vector<float> out(p.rows * p.outputs, NAN);
  p.out = out.data();
  lapa2::cpu::run_linear(p, {kThreads, on_new_threads}, isa);
  return out;
}

// Visits the product in both layouts. The weight is a window of a wider matrix that is full of NaN,
// and ends where its memory ends.
template <class Visit>
void for_each_product(int rows, int inputs, int outputs, Visit visit) {
  const auto x = random_floats(rows * inputs), bias = random_floats(outputs);
  for (const bool transposed : {false, true}) {
    const int width = transposed ? outputs : inputs, stride = width + 3;
    auto weight = random_floats((transposed ? inputs : outputs) * stride - 3);
    for (size_t i = 0; i < weight.size(); ++i) {
      if (static_cast<int>(i % stride) >= width) weight[i] = NAN;
    }
    Linear p{rows, inputs, outputs, x.data(), weight.data(), stride, 1, bias.data(), nullptr};
    if (transposed) std::swap(p.output_stride, p.input_stride);
    if (rows % 2) p.bias = nullptr;
    for_each_variant([&] { visit(p); });
  }
}

void check(int rows, int inputs, int outputs) {
  for_each_product(rows, inputs, outputs, [&](const Linear& p) {
    const std::vector<float> out = multiply(p);
    for (int row = 0; row < rows; ++row) {
      for (int output = 0; output < outputs; ++output) {
        double sum = p.bias ? p.bias[output] : 0;
        for (int i = 0; i < inputs; ++i) {
          sum += p.x[row * inputs + i] * p.weight[output * p.output_stride + i * p.input_stride];
        }
        CHECK(is_close(out[row * outputs + output], sum, 1e-4));
      }
    }
  });
}

}  // namespace

TEST(every_number_of_rows) {
  for (int rows = 1; rows <= lapa2::cpu::kMaxLinearRows; ++rows) check(rows, 45, 21);
}

TEST(sizes_around_tile_edges) {
  for (int inputs : {1, 7, 8, 16, 17, 33, 64, 65, 130}) {
    for (int outputs : {1, 3, 4, 15, 16, 17, 50}) check(4, inputs, outputs);
  }
}

TEST(several_threads) { check(7, 20, 7001); }

TEST(a_row_has_the_same_bits_alone_and_in_a_batch) {
  for_each_product(20, 150, 40, [](Linear p) {
    const std::vector<float> batch = multiply(p);
    p.x += 13 * p.inputs, p.rows = 1;
    const std::vector<float> alone = multiply(p);
    CHECK(std::equal(alone.begin(), alone.end(), batch.begin() + 13 * p.outputs));
  });
}

int main(int argc, char** argv) { return run(argc, argv); }
