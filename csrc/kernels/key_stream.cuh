// One warp's pipeline from the KV cache to shared memory.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

template <class T>
struct KeyTile {
  const T *keys, *values;
  int first;      // position of its first key
  unsigned live;  // bit j: key first + j is in range and not masked
};

// The warps of a block take a split's tiles in turn. Each has stages of its own, so the loop needs
// no block-wide barrier. A dead key is never read and arrives as zeros: its weight will be zero,
// but zero times a NaN in the cache would not be.
template <class Tiles>
class KeyStream {
  using T = typename Tiles::Element;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kStep = Tiles::kWarps * kTileKeys;
  // Unrolled copies keep their offsets in registers, of which the widest variant has none to spare.
  static constexpr int kUnrolledCopies = Tiles::kChunks <= 32 ? 8 : 2;
  static_assert(kStages * kTileKeys <= 32, "the live bits of all stages share a register");

 public:
  __device__ KeyStream(const Params& p, int row, int kv_head, KeyRange range, T* stages)
      : p_(p),
        keys_(p.k.at<T>(row, kv_head, 0)),
        values_(p.v.at<T>(row, kv_head, 0)),
        mask_(p.key_mask ? p.key_mask + row * p.key_mask_row_stride : nullptr),
        stages_(stages),
        first_(range.begin + warp_id() * kTileKeys),
        end_(range.end),
        chunked_(p.size % Tiles::kChunk == 0 && is_aligned(keys_, p.k.position_stride) &&
                 is_aligned(values_, p.v.position_stride)) {
    lookahead_ = read_mask(first_);
#pragma unroll
    for (int ahead = 0; ahead < kStages - 1; ++ahead) fetch(ahead);
  }

  __device__ bool done() const { return first_ >= end_; }

  // Starts the copy of a later tile, and waits for the current one.
  __device__ KeyTile<T> acquire() {
    fetch(kStages - 1);
    wait_for_copies<kStages - 1>();
    __syncwarp();  // every lane's part of the tile has landed
    return {stage(0), stage(0) + Tiles::kTile, first_, live_ % (1u << kTileKeys)};
  }

  __device__ void release() {
    __syncwarp();  // no lane still reads the stage that is overwritten next
    first_ += kStep;
    current_ = (current_ + 1) % kStages;
    live_ >>= kTileKeys;
  }

 private:
  __device__ static bool is_aligned(const T* data, int64_t stride) {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % Tiles::kChunk == 0;
  }

  __device__ T* stage(int ahead) const {
    return stages_ + (current_ + ahead) % kStages * 2 * Tiles::kTile;
  }

  __device__ unsigned read_mask(int first) const {
    const int key = first + lane_id();
    if (lane_id() >= kTileKeys || key >= end_) return 0;
    return mask_ ? mask_[key] : 1;
  }

  __device__ void fetch(int ahead) {
    const int first = first_ + ahead * kStep;
    const unsigned live = __ballot_sync(kAllLanes, lookahead_ != 0);
    lookahead_ = read_mask(first + kStep);  // one tile early, so that no copy waits for the mask
    live_ |= live << ahead * kTileKeys;
    if (live) {
      copy_tile(stage(ahead), keys_, p_.k.position_stride, first, live);
      copy_tile(stage(ahead) + Tiles::kTile, values_, p_.v.position_stride, first, live);
    }
    commit_copies();
  }

  __device__ void copy_tile(T* tile, const T* cache, int64_t stride, int first,
                            unsigned live) const {
    const T* source = cache + first * stride;
    if (chunked_) {
#pragma unroll kUnrolledCopies
      for (int pass = 0; pass < kTileKeys * Tiles::kChunks / kLanes; ++pass) {
        const int chunk = pass * kLanes + lane_id();
        const int key = chunk / Tiles::kChunks, column = chunk % Tiles::kChunks * Tiles::kChunk;
        const bool wanted = (live >> key & 1) && column < p_.size;
        copy_async(tile + key * Tiles::kPitch + column,
                   wanted ? source + key * stride + column : source, wanted);
      }
    } else {  // a view that 16-byte loads cannot read: slow, but still no copy of the cache
#pragma unroll 1
      for (int i = lane_id(); i < kTileKeys * Tiles::kSize; i += kLanes) {
        const int key = i / Tiles::kSize, column = i % Tiles::kSize;
        const bool wanted = (live >> key & 1) && column < p_.size;
        tile[key * Tiles::kPitch + column] = wanted ? source[key * stride + column] : T{};
      }
    }
  }

  const Params& p_;
  const T *keys_, *values_;
  const uint8_t* mask_;
  T* stages_;
  int first_, end_;
  bool chunked_;
  int current_ = 0;
  unsigned live_ = 0;   // kTileKeys bits for each stage, the current one lowest
  unsigned lookahead_;  // whether this lane's key is live in the next tile to fetch
};

}  // namespace lapa2
