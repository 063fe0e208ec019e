// One task of the CPU kernel, in float32 whatever the cache holds.
//
// The keys come in chunks that fit the nearest cache. All of the task's vectors use a chunk, a few
// at a time, before the next is touched, so memory is read once for a whole group of heads.
#include "cpu/task.h"

#include "cpu/simd.h"

namespace lapa2::cpu {
namespace {

constexpr int kChunk = 32;
// The products keep kBand x kBlock sums and kBlock operands in AVX2's 16 registers.
constexpr int kBand = 3;   // vectors
constexpr int kBlock = 4;  // keys, or registers of output columns
constexpr int kCacheLine = 64;

template <class T>
class Task {
 public:
  Task(const Params& p, const Work& work)
      : p_(p),
        work_(work),
        size_(p.size),
        length_(p.length(work.row)),
        keys_(p.k.at<T>(work.row, work.kv_head, 0)),
        values_(p.v.at<T>(work.row, work.kv_head, 0)) {
    for (int s = 0; s < p.span_count; ++s) {
      spans_[s] = {p.span_edge(work.row, s, 0), p.span_edge(work.row, s, 1)};
    }
    for (int i = 0; i < work.vectors; ++i) {
      Vector& vector = vectors_[i];
      const int index = work.first_vector + i;
      vector.query = index % p.queries;
      vector.bias = p.span_biases(work.row, work.kv_head, index);
      const T* q = p.q.at<T>(work.row, work.kv_head * p.group() + index / p.queries, vector.query);
      for (int column = 0; column < size_; column += kWidth) {
        const int left = size_ - column;
        store(vector.q + column, left < kWidth ? load_partial(q + column, left) : load(q + column));
        store(vector.out + column, Floats{});
      }
    }
  }

  void run() {
    const KeyRange range = split_range(length_, p_.splits, work_.split);
    for (int next = range.begin; gather(next, range.end);) {
      for (int first = 0, band; first < work_.vectors; first += band) {
        const int left = work_.vectors - first;
        band = left == 4 ? 2 : (left < kBand ? left : kBand);  // 2 + 2 is faster than 3 + 1
        if (band == 1) attend<1>(vectors_ + first);
        if (band == 2) attend<2>(vectors_ + first);
        if (band == 3) attend<3>(vectors_ + first);
      }
    }
  }

  void store_records(float* records, int64_t stride) const {
    for (int i = 0; i < work_.vectors; ++i, records += stride) {
      const Vector& vector = vectors_[i];
      records[kRecordMax] = vector.max;
      records[kRecordSum] = sum_lanes(vector.sum);
      std::memcpy(records + kRecordSpans, vector.span_sum, sizeof vector.span_sum);
      std::memcpy(records + kRecordOut, vector.out, size_ * sizeof(float));
    }
  }

 private:
  struct Vector {
    float q[kMaxHeadSize], out[kMaxHeadSize];
    float scores[kChunk];  // dot products, then logits, then weights
    Floats sum = {};
    float max = -INFINITY;
    float span_sum[kMaxSpans] = {};
    const float* bias;  // for each span
    int query;
  };

  // Lists the next live keys. A dead one is never read.
  bool gather(int& next, int end) {
    const uint8_t* mask = p_.key_mask ? p_.key_mask + work_.row * p_.key_mask_row_stride : nullptr;
    int count = 0;
    for (; next < end && count < kChunk; ++next) {
      if (!mask || mask[next]) live_[count++] = next;
    }
    if (count == 0) return false;
    for (int i = count; i < kChunk; ++i) live_[i] = live_[count - 1];
    count_ = count;
    keys_ahead_ = next + kChunk <= end ? kChunk : 0;
    return true;
  }

  const T* key(int i) const { return keys_ + live_[i] * p_.k.position_stride; }
  const T* value(int i) const { return values_ + live_[i] * p_.v.position_stride; }

  template <int kVectors>
  void attend(Vector* band) {
    for (int first = 0; first < count_; first += kBlock) multiply_keys<kVectors>(band, first);
    for (int g = 0; g < kVectors; ++g) weigh(band[g]);
    int column = 0;
    for (; column + kBlock * kWidth <= size_; column += kBlock * kWidth) {
      add_values<kVectors, kBlock>(band, column, [](const T* at) { return load(at); });
    }
    for (; column + kWidth <= size_; column += kWidth) {
      add_values<kVectors, 1>(band, column, [](const T* at) { return load(at); });
    }
    if (const int left = size_ - column) {
      add_values<kVectors, 1>(band, column, [=](const T* at) { return load_partial(at, left); });
    }
  }

  // Each product prefetches what the other reads next: the hardware alone falls behind when a
  // loop turns from keys to values and back.
  template <int kVectors>
  void multiply_keys(Vector* band, int first) const {
    const T* rows[kBlock];
    for (int j = 0; j < kBlock; ++j) {
      rows[j] = key(first + j);
      if (band == vectors_) prefetch(value(first + j), size_);
    }
    Floats sums[kVectors][kBlock] = {};
    const auto add_columns = [&](int column, auto read) {
#pragma GCC unroll 4
      for (int j = 0; j < kBlock; ++j) {
        const Floats k = read(rows[j] + column);
#pragma GCC unroll 4
        for (int g = 0; g < kVectors; ++g) sums[g][j] += load(band[g].q + column) * k;
      }
    };
    int column = 0;
    for (; column + kWidth <= size_; column += kWidth) {
      add_columns(column, [](const T* at) { return load(at); });
    }
    if (const int left = size_ - column) {
      add_columns(column, [=](const T* at) { return load_partial(at, left); });
    }
#pragma GCC unroll 4
    for (int g = 0; g < kVectors; ++g) store_sums(band[g].scores + first, sums[g]);
  }

  template <int kVectors, int kRegisters, class Read>
  void add_values(Vector* band, int column, Read read) const {
    Floats sums[kVectors][kRegisters] = {};
    const int64_t ahead = keys_ahead_ * p_.k.position_stride + column;
    for (int i = 0; i < count_; ++i) {
      const T* row = value(i) + column;
      if (band == vectors_) prefetch(key(i) + ahead, kRegisters * kWidth);
#pragma GCC unroll 4
      for (int j = 0; j < kRegisters; ++j) {
        const Floats v = read(row + j * kWidth);
#pragma GCC unroll 4
        for (int g = 0; g < kVectors; ++g) sums[g][j] += band[g].scores[i] * v;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kRegisters; ++i) {
      float* out = band[i / kRegisters].out + column + i % kRegisters * kWidth;
      store(out, load(out) + sums[i / kRegisters][i % kRegisters]);
    }
  }

  static void prefetch(const T* first, int count) {
    for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(first + i);
  }

  // Calls visit(span, i) for each of the chunk's keys that lies in a span. Most chunks have none.
  template <class Visit>
  void for_keys_in_spans(Visit visit) const {
    for (int s = 0; s < p_.span_count; ++s) {
      const auto [begin, end] = spans_[s];
      if (end <= live_[0] || live_[count_ - 1] < begin) continue;
      for (int i = 0; i < count_; ++i) {
        if (begin <= live_[i] && live_[i] < end) visit(s, i);
      }
    }
  }

  // From dot products to weights: the one place where a score changes, and the running softmax.
  void weigh(Vector& vector) const {
    float* x = vector.scores;
    for (int i = 0; i < count_; ++i) x[i] *= p_.scale;
    for (int i = 0; p_.softcap != 0 && i < count_; ++i)
      x[i] = p_.softcap * tanhf(x[i] / p_.softcap);
    for_keys_in_spans([&](int s, int i) { x[i] += vector.bias[s]; });
    const int last_key = length_ - p_.queries + vector.query;
    for (int i = kChunk - 1; i >= 0 && (i >= count_ || live_[i] > last_key); --i) x[i] = -INFINITY;

    Floats max = splat(vector.max);
    for (int i = 0; i < kChunk; i += kWidth) max = load(x + i) > max ? load(x + i) : max;
    if (const float highest = max_lanes(max); highest > vector.max) raise_max(vector, highest);

    const float base = vector.max == -INFINITY ? 0 : vector.max;
    for (int i = 0; i < kChunk; i += kWidth) {
      const Floats weights = exp_nonpositive(load(x + i) - base);
      store(x + i, weights);
      vector.sum += weights;
    }
    for_keys_in_spans([&](int s, int i) { vector.span_sum[s] += x[i]; });
  }

  void raise_max(Vector& vector, float max) const {
    const Floats keep = exp_nonpositive(splat(vector.max - max));
    vector.max = max;
    vector.sum *= keep;
    for (float& span_sum : vector.span_sum) span_sum *= keep[0];
    for (int i = 0; i < size_; i += kWidth) store(vector.out + i, load(vector.out + i) * keep);
  }

  const Params& p_;
  const Work& work_;
  const int size_, length_;
  const T *keys_, *values_;
  KeyRange spans_[kMaxSpans];
  int live_[kChunk];  // positions; the last one repeats to the end
  int count_ = 0, keys_ahead_ = 0;
  Vector vectors_[kTileVectors];
};

}  // namespace

// Flattened, so that no shared inline function is emitted with this file's instruction set.
[[gnu::flatten]] void LAPA2_ISA::run_task(const Params& p, const Work& work, float* records,
                                          int64_t stride) {
  visit_dtype(p.dtype, [&]<class T>(T) {
    Task<T> task(p, work);
    task.run();
    task.store_records(records, stride);
  });
}

}  // namespace lapa2::cpu
