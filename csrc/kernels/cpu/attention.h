// One task of the CPU's attention, with sums in float32 whatever the cache holds.
//
// The keys come in chunks that fit the nearest cache. All of the task's vectors use a chunk, a few
// at a time, before the next is touched, so memory is read once for a whole group of heads.
#pragma once

#include <climits>

#include "cpu/simd.h"
#include "records.h"

namespace lapa2::cpu {
namespace {

constexpr int kChunk = 32;

// Up to kChunk live keys. A dead one is never listed, and so never read. The last key repeats to
// the end, at a position that no range holds.
template <class T>
struct Chunk {
  const T *keys[kChunk], *values[kChunk];
  int positions[kChunk];
  int count;

  Ints holds(KeyRange range, int first) const {
    const Ints position = read<Ints>(positions + first, Whole{});
    return (position >= range.begin) & (position < range.end);
  }
  bool meets(KeyRange range) const {
    return positions[0] < range.end && range.begin <= positions[count - 1];
  }

  bool lies_in(KeyRange range) const {
    return range.begin <= positions[0] && positions[count - 1] < range.end;
  }

  // Takes the next keys off the front of `range`.
  void fill(const Params& p, const Work& work, KeyRange& range) {
    int n = 0;
    while (n < kChunk && !range.empty()) {
      const Slot slot = p.slot(work.row, range.begin);
      const int first = range.begin, in_block = p.block_table ? p.block_size - slot.offset : kChunk;
      const int run = smaller(smaller(kChunk - n, in_block), range.end - first);
      range.begin += run;
      if (!p.exists(slot)) continue;
      const T* key = p.k.at<T>(slot.block, work.kv_head, slot.offset);
      const T* value = p.v.at<T>(slot.block, work.kv_head, slot.offset);
      for (int i = 0; i < run; ++i) {
        keys[n] = key + i * p.k.position_stride, values[n] = value + i * p.v.position_stride;
        positions[n] = first + i;
        n += p.unmasked(work.row, first + i) != 0;
      }
    }
    for (count = n; count && n < kChunk; ++n) {
      keys[n] = keys[count - 1], values[n] = values[count - 1], positions[n] = INT_MAX;
    }
  }
};

template <class T>
class Attention {
 public:
  Attention(const Params& p, const Work& work) : p_(p), work_(work), size_(p.size) {
    KeyRange hull{p.keys, 0};
    for (int i = 0; i < work.vectors; ++i) {
      const KeyRange keys = states_[i].keys = work.keys_of(p, work.vector(p, i));
      if (keys.empty()) continue;
      hull = {smaller(hull.begin, keys.begin), keys.end > hull.end ? keys.end : hull.end};
    }
    range_ = split_range(hull, work.part, work.split);
    for (int i = 0; i < work.vectors; ++i) start(states_[i], work.vector(p, i));
  }

  void run() {
    for (now_->fill(p_, work_, range_); now_->count; std::swap(now_, next_)) {
      next_->fill(p_, work_, range_);
      p_.span_q.data ? score_with_both_queries() : score();
      for (int i = 0; i < work_.vectors; ++i) weigh(states_[i]);
      for_each_band<kBand>(work_.vectors, [&]<int kVectors>(int first, Size<kVectors>) {
        const KeyRange ahead = to_prefetch(first, kVectors);
        int column = 0;
        for (; column + kBlock * kWidth <= size_; column += kBlock * kWidth) {
          add_values<kVectors, kBlock>(states_ + first, column, Whole{}, ahead);
        }
        for_columns(column, size_, [&](int at, auto count) {
          add_values<kVectors, 1>(states_ + first, at, count, ahead);
        });
      });
    }
  }

  void store_records(float* const* records) const {
    for (int i = 0; i < work_.vectors; ++i) {
      const State& state = states_[i];
      records[i][kRecordMax] = state.max;
      records[i][kRecordSum] = sum_lanes(state.sum);
      store_sums<kMaxSpans>(records[i] + kRecordSpans, state.span_sums);
      std::memcpy(records[i] + kRecordOut, state.out, size_ * sizeof(float));
    }
  }

 private:
  // The products keep kBand x kBlock sums in registers.
  static constexpr int kBand = kRegisters == 32 ? 4 : 3;  // vectors
  static constexpr int kBlock = 4;                        // keys, or registers of output columns
  static constexpr int kScores = kChunk / kWidth;

  using Operand = typename Dot<T>::Operand;

  struct State {
    Operand queries[2][kMaxHeadSize / Dot<T>::kColumns];  // q and span_q
    const Operand* q;                                     // the one in use
    Floats out[kMaxHeadSize / kWidth];
    float scores[kChunk];  // dot products, then weights
    Floats sum, span_sums[kMaxSpans];
    float max, bias[kMaxSpans], gain[kMaxSpans];
    KeyRange keys, spans[kMaxSpans];
    bool takes_span_q[kMaxSpans];
  };

  void start(State& state, Vector x) const {
    for (int i = 0; i < (p_.span_q.data ? 2 : 1); ++i) {
      const T* q = (i ? p_.span_q : p_.q).template at<T>(x.row, x.head, x.query);
      for_columns<Dot<T>::kColumns>(0, size_, [&](int column, auto count) {
        state.queries[i][column / Dot<T>::kColumns] = Dot<T>::operand(q + column, count);
      });
    }
    state.q = state.queries[0];
    for (int i = 0; i * kWidth < size_; ++i) state.out[i] = Floats{};
    for (Floats& sum : state.span_sums) sum = Floats{};
    state.sum = Floats{}, state.max = -INFINITY;
    for (int s = 0; s < p_.span_count; ++s) {
      state.spans[s] = p_.span(x.row, s), state.bias[s] = p_.bias.at(x, s);
      state.gain[s] = p_.span_gain(x, s), state.takes_span_q[s] = p_.takes_span_q(x.row, s);
    }
    const T* value = p_.gate_count ? p_.own_value<T>(x) : nullptr;
    for (int gate = 0; gate < p_.gate_count; ++gate) {
      Floats products{}, squares{};
      for_columns(0, value ? size_ : 0, [&](int column, auto count) {
        const Floats v = load(value + column, count);
        products += v * load(p_.weights_of_gate(x, gate) + column, count), squares += v * v;
      });
      const float opening = sum_lanes(products) / sqrtf(sum_lanes(squares) / size_ + kGateEpsilon) +
                            p_.inputs_of_gate(x, gate);
      for (int s = 0; s < p_.span_count; ++s)
        state.bias[s] += opening * p_.gain_of_gate(x, gate, s);
    }
  }

  // The next chunk is prefetched at the pace at which this one is used: a processor drops the
  // requests of a burst. Each band of vectors takes its part of the keys.
  KeyRange to_prefetch(int first, int vectors) const {
    if (!next_->count) return {};
    return {first * kChunk / work_.vectors, (first + vectors) * kChunk / work_.vectors};
  }

  // The next chunk's keys and values, in the order in which to prefetch them. Scattered blocks
  // arrive sooner if the chunk's two halves take turns.
  const T* upcoming(unsigned i) const {
    const unsigned key = p_.block_table ? i / 4 + i / 2 % 2 * (kChunk / 2) : i / 2;
    return i % 2 ? next_->values[key] : next_->keys[key];
  }

  void score() {
    for_each_band<kBand>(work_.vectors, [&]<int kVectors>(int first, Size<kVectors>) {
      const KeyRange ahead = to_prefetch(first, kVectors);
      for (int i = 0; i < now_->count; i += kBlock) {
        ahead.holds(i) ? multiply_keys<kVectors, true>(states_ + first, i)
                       : multiply_keys<kVectors, false>(states_ + first, i);
      }
    });
  }

  // Only a chunk that holds the edge of such a span is scored twice.
  void score_with_both_queries() {
    bool has_edge = false;
    for (int i = 0; i < work_.vectors; ++i) {
      State& state = states_[i];
      bool meets = false, is_inside = false;
      for (int s = 0; s < p_.span_count; ++s) {
        meets |= state.takes_span_q[s] && now_->meets(state.spans[s]);
        is_inside |= state.takes_span_q[s] && now_->lies_in(state.spans[s]);
      }
      state.q = state.queries[is_inside], has_edge |= meets && !is_inside;
    }
    score();
    if (!has_edge) return;

    float others[kTileVectors / 2][kChunk];
    for (int i = 0; i < work_.vectors; ++i) {
      std::memcpy(others[i], states_[i].scores, sizeof others[i]);
      states_[i].q = states_[i].queries[1];
    }
    score();
    for (int i = 0; i < work_.vectors; ++i) {
      State& state = states_[i];
      for_spans(state, [&](int s, int r, Ints in) {
        float* target = others[i] + r * kWidth;
        if (state.takes_span_q[s])
          store(target, in ? load(state.scores + r * kWidth) : load(target));
      });
      std::memcpy(state.scores, others[i], sizeof others[i]);
    }
  }

  template <int kVectors, bool kPrefetches>
  void multiply_keys(State* band, int first) const {
    const T *rows[kBlock], *ahead[kBlock];
    for (int j = 0; j < kBlock; ++j) {
      rows[j] = now_->keys[first + j];
      if (kPrefetches) ahead[j] = upcoming(first + j);
    }
    Floats sums[kVectors * kBlock] = {};
    for_columns<Dot<T>::kColumns>(0, size_, [&](unsigned column, auto count) {
#pragma GCC unroll 4
      for (int j = 0; j < kBlock; ++j) {
        if (kPrefetches) __builtin_prefetch(ahead[j] + column);
        const auto k = Dot<T>::operand(rows[j] + column, count);
#pragma GCC unroll 4
        for (int g = 0; g < kVectors; ++g) {
          Floats& sum = sums[g * kBlock + j];
          sum = multiply_add(sum, band[g].q[column / Dot<T>::kColumns], k);
        }
      }
    });
    float dots[kVectors * kBlock];
    store_sums<kVectors * kBlock>(dots, sums);
#pragma GCC unroll 4
    for (int g = 0; g < kVectors; ++g) {
      std::memcpy(band[g].scores + first, dots + g * kBlock, kBlock * sizeof(float));
    }
  }

  template <int kVectors, int kColumns, class Count>
  void add_values(State* band, int column, Count count, KeyRange ahead) const {
    Floats sums[kVectors * kColumns];
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kColumns; ++i) {
      sums[i] = band[i / kColumns].out[column / kWidth + i % kColumns];
    }
    for (int i = 0; i < now_->count; ++i) {
      const T* row = now_->values[i] + column;
      if (ahead.holds(i)) prefetch(upcoming(kChunk + i) + column, kColumns * kWidth);
#pragma GCC unroll 4
      for (int j = 0; j < kColumns; ++j) {
        const Floats v = load(row + j * kWidth, count);
#pragma GCC unroll 4
        for (int g = 0; g < kVectors; ++g) sums[g * kColumns + j] += band[g].scores[i] * v;
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kVectors * kColumns; ++i) {
      band[i / kColumns].out[column / kWidth + i % kColumns] = sums[i];
    }
  }

  static void prefetch(const T* first, int count) {
    for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(first + i);
  }

  // Calls visit(span, r, lanes) for the scores of register r that lie in a span. Most chunks have
  // none.
  template <class Visit>
  void for_spans(const State& state, Visit visit) const {
    for (int s = 0; s < p_.span_count; ++s) {
      if (!now_->meets(state.spans[s])) continue;
#pragma GCC unroll 8
      for (int r = 0; r < kScores; ++r) visit(s, r, now_->holds(state.spans[s], r * kWidth));
    }
  }

  // From dot products to weights: the one place where a score changes, and the running softmax.
  void weigh(State& state) const {
    const bool is_capped = p_.softcap != 0;
    for (int i = 0; is_capped && i < now_->count; ++i) {
      state.scores[i] = tanhf(state.scores[i] * p_.scale / p_.softcap);
    }
    Floats x[kScores], max = splat(state.max);
#pragma GCC unroll 8
    for (int r = 0; r < kScores; ++r) {
      x[r] = load(state.scores + r * kWidth) * (is_capped ? p_.softcap : p_.scale);
    }
    for_spans(state, [&](int s, int r, Ints in) { x[r] = in ? x[r] + state.bias[s] : x[r]; });
    if (!state.keys.holds(now_->positions[0]) || !state.keys.holds(now_->positions[kChunk - 1])) {
#pragma GCC unroll 8
      for (int r = 0; r < kScores; ++r) {
        x[r] = now_->holds(state.keys, r * kWidth) ? x[r] : splat(-INFINITY);
      }
    }

#pragma GCC unroll 8
    for (int r = 0; r < kScores; ++r) max = larger(x[r], max);
    if (const float highest = max_lanes(max); highest > state.max) raise_max(state, highest);
    const float base = state.max == -INFINITY ? 0 : state.max;
#pragma GCC unroll 8
    for (int r = 0; r < kScores; ++r) {
      x[r] = exp_nonpositive(x[r] - base);
      store(state.scores + r * kWidth, x[r]);
      state.sum += x[r];
    }
    for_spans(state, [&](int s, int r, Ints in) {
      state.span_sums[s] += in ? x[r] : Floats{};
      float* weights = state.scores + r * kWidth;
      if (p_.gain.data) store(weights, load(weights) * (in ? splat(state.gain[s]) : splat(1)));
    });
  }

  void raise_max(State& state, float max) const {
    const Floats keep = exp_nonpositive(splat(state.max - max));
    state.max = max;
    state.sum *= keep;
    for (int s = 0; s < p_.span_count; ++s) state.span_sums[s] *= keep;
    for (int i = 0; i * kWidth < size_; ++i) state.out[i] *= keep;
  }

  const Params& p_;
  const Work& work_;
  const int size_;
  KeyRange range_;  // what is not yet in a chunk
  Chunk<T> chunks_[2], *now_ = chunks_, *next_ = chunks_ + 1;
  State states_[kTileVectors];
};

}  // namespace
}  // namespace lapa2::cpu
