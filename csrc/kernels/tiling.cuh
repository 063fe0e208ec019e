// The shapes of one kernel variant: its warps, its shared memory and a lane's part of a product.
#pragma once

#include "platform.cuh"
#include "records.h"

namespace lapa2 {

// What one vector attends to, and with which biases and gains. A span that does not exist is empty.
struct Scope {
  KeyRange keys, spans[kMaxSpans];
  float bias[kMaxSpans], gain[kMaxSpans];
  bool takes_span_q[kMaxSpans];
};

// Serves every head size up to kSize_: the columns beyond the real size hold zeros.
template <class Element_, int kSize_>
struct Tiling {
  using Element = Element_;
  static constexpr int kSize = kSize_;
  static constexpr int kChunk = 16 / sizeof(Element);  // elements in one 16-byte load
  static constexpr int kChunks = kSize / kChunk;

  // A tile is 16 rows of queries, keys or values. One spare chunk makes the pitch an odd number
  // of chunks, so that eight consecutive rows start in different banks.
  static constexpr int kPitch = kSize + kChunk;
  static constexpr int kTile = kTileKeys * kPitch;

  // Longer rows get fewer warps, which keeps a block's bytes in flight about the same.
  static constexpr int kWarps = kChunks <= 16 ? 4 : (kChunks <= 32 ? 2 : 1);
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kStages = 2;

  // Shared memory: the query tile, the scopes, then each warp's stages of a key and a value tile.
  static constexpr int kTileBytes = kTile * sizeof(Element);
  static constexpr int kWarpBytes = kStages * 2 * kTileBytes;
  static constexpr int kVectorBytes = kTileBytes + kTileVectors * sizeof(Scope);
  static constexpr int kSharedBytes = kVectorBytes + kWarps * kWarpBytes;
  // Blocks whose shared memory fits on an H100's multiprocessor. Registers must not lower that,
  // except that four blocks leave a thread 128 of them, which is too few for heads above 64.
  static constexpr int kBlocks =
      kSharedBytes <= 56 * 1024 && kSize <= 64 ? 4 : (kSharedBytes <= 75 * 1024 ? 3 : 2);
  static constexpr int kRecord = kRecordOut + kSize;

  static_assert(kSize >= 16 && (kSize & (kSize - 1)) == 0, "the lanes copy whole rows");
  static_assert(kVectorBytes % 16 == 0, "the stages take 16-byte copies");
  static_assert(kTileVectors == kTileKeys, "queries and keys share one tile shape");
  static_assert(kSharedBytes <= 99 * 1024, "the most that sm_86 and sm_89 give a block");
  static_assert(kTileVectors * kRecord * sizeof(float) <= kWarpBytes,
                "a warp's records reuse its stages");
};

// A warp's 16 x kColumns product, spread over its lanes as mma leaves it: part[i][e] is the
// element at (fragment_row(e / 2), fragment_column(i, e % 2)). So a lane holds pieces of two
// rows, and the four lanes of a "quad" hold those two rows whole.
template <int kColumns>
struct Fragment {
  static constexpr int kParts = kColumns / 8;
  float part[kParts][4] = {};
};

__device__ inline int fragment_row(int half) { return lane_id() / 4 + 8 * half; }
__device__ inline int fragment_column(int part, int odd) {
  return 8 * part + 2 * (lane_id() % 4) + odd;
}

}  // namespace lapa2
