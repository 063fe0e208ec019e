// One warp's pipeline from the KV cache to shared memory.
#pragma once

#include "tiling.cuh"

namespace lapa2 {

template <class T>
struct KeyTile {
  const T *keys, *values;
};

// The warps of a block take a split's tiles in turn. Each has stages of its own, so the loop needs
// no block-wide barrier. A tile starts at a multiple of 16, and so lies in one block of a paged
// cache. A dead key is never read and arrives as zeros: its weight will be zero, but zero times a
// NaN in the cache would not be.
template <class Tiles>
class KeyStream {
  using T = typename Tiles::Element;
  static constexpr int kStages = Tiles::kStages;
  static constexpr int kStep = Tiles::kWarps * kTileKeys;
  static constexpr unsigned kWholeTile = (1u << kTileKeys) - 1;
  // The lanes that copy one key. Each lane keeps its column, so it only ever adds a stride.
  static constexpr int kAcross = Tiles::kChunks < kLanes ? Tiles::kChunks : kLanes;
  static constexpr int kDown = kLanes / kAcross;
  static_assert(kStages * kTileKeys <= 32, "the live bits of all stages share a register");

 public:
  __device__ KeyStream(const Params& p, const Work& work, KeyRange range, T* stages)
      : p_(p),
        keys_(p.k.at<T>(0, work.kv_head, 0)),
        values_(p.v.at<T>(0, work.kv_head, 0)),
        stages_(stages),
        range_(range),
        row_(work.row),
        first_(tile_start(range.begin) + warp_id() * kTileKeys),
        aligned_(p.size % Tiles::kChunk == 0 && is_aligned(keys_, p.k) &&
                 is_aligned(values_, p.v)) {
    upcoming_ = look_up(first_);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) fetch<false>(stage, stage);
  }

  __device__ bool done() const { return first_ >= range_.end; }
  __device__ int first() const { return first_; }  // the position of the current tile
  // Bit j: key first() + j is in range and not masked.
  __device__ unsigned live() const { return live_ & kWholeTile; }
  __device__ bool is_whole() const { return live() == kWholeTile; }
  __device__ bool is_aligned() const { return aligned_; }

  // Waits for the current tile.
  __device__ KeyTile<T> acquire() const {
    wait_for_copies<kStages - 1>();
    __syncwarp();  // every lane's part of the tile has landed
    return {stage(current_), stage(current_) + Tiles::kTile};
  }

  // Moves on, and starts the copy of a later tile into the stage that falls free.
  template <bool kKnownAligned>
  __device__ void release() {
    __syncwarp();  // no lane still reads that stage
    first_ += kStep;
    live_ >>= kTileKeys;
    fetch<kKnownAligned>(kStages - 1, current_);
    current_ = (current_ + 1) % kStages;
  }

 private:
  struct Upcoming {
    Slot slot;
    uint8_t unmasked;  // this lane's key
  };

  __device__ static bool is_aligned(const T* data, const View& view) {
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
           (view.row_stride | view.position_stride) % Tiles::kChunk == 0;
  }

  __device__ T* stage(unsigned index) const { return stages_ + index * 2 * Tiles::kTile; }

  __device__ Upcoming look_up(int first) const {
    Upcoming tile{};
    const int key = first + lane_id();
    if (first < range_.end) tile.slot = p_.slot(row_, first);
    if (lane_id() < kTileKeys && range_.holds(key)) tile.unmasked = p_.unmasked(row_, key);
    return tile;
  }

  template <bool kKnownAligned>
  __device__ void fetch(int ahead, unsigned into) {
    const Slot slot = upcoming_.slot;
    const unsigned live = __ballot_sync(kAllLanes, upcoming_.unmasked && p_.exists(slot));
    live_ |= live << ahead * kTileKeys;
    if (live && (kKnownAligned || aligned_)) {
      copy_chunks(stage(into), keys_, p_.k, slot, live);
      copy_chunks(stage(into) + Tiles::kTile, values_, p_.v, slot, live);
    } else if (live) {
      copy_elements(stage(into), keys_, p_.k, slot, live);
      copy_elements(stage(into) + Tiles::kTile, values_, p_.v, slot, live);
    }
    commit_copies();
    // One tile early, so that no copy waits for the mask or the block table.
    upcoming_ = look_up(first_ + (ahead + 1) * kStep);
  }

  __device__ void copy_chunks(T* tile, const T* head, const View& view, Slot slot,
                              unsigned live) const {
    const int key = lane_id() / kAcross, column = lane_id() % kAcross * Tiles::kChunk;
    const unsigned block = slot.block, offset = slot.offset + key;  // no sign to extend
    const T* source = head + block * view.row_stride + offset * view.position_stride + column;
    T* target = tile + key * Tiles::kPitch + column;
#pragma unroll 1
    for (int right = 0; right < Tiles::kSize; right += kAcross * Tiles::kChunk) {
      const unsigned wanted = column + right < p_.size ? live >> key : 0;
      const T* next = source + right;
#pragma unroll
      for (int down = 0; down < kTileKeys; down += kDown) {
        copy_async(target + down * Tiles::kPitch + right, next, wanted & 1u << down);
        next += kDown * view.position_stride;
      }
    }
  }

  // For a view that 16-byte loads cannot read: slow, but still no copy of the cache.
  __device__ void copy_elements(T* tile, const T* head, const View& view, Slot slot,
                                unsigned live) const {
    const T* source = head + slot.block * view.row_stride + slot.offset * view.position_stride;
#pragma unroll 1
    for (int i = lane_id(); i < kTileKeys * Tiles::kSize; i += kLanes) {
      const int key = i / Tiles::kSize, column = i % Tiles::kSize;
      const bool wanted = (live >> key & 1) && column < p_.size;
      tile[key * Tiles::kPitch + column] =
          wanted ? source[key * view.position_stride + column] : T{};
    }
  }

  const Params& p_;
  const T *keys_, *values_;  // of this KV head, in block 0
  T* stages_;
  const KeyRange range_;
  const int row_;
  int first_;
  const bool aligned_;
  unsigned current_ = 0;
  unsigned live_ = 0;  // kTileKeys bits for each stage, the current one lowest
  Upcoming upcoming_;  // the next tile to fetch
};

}  // namespace lapa2
