// Split-KV decode attention with a bias on spans of keys.
//
//   A block owns one split of one row's keys for one KV head, and up to 16 of the vectors (queries
//   of query heads) that read this head. So the cache is read once for a whole group.
//   A warp owns every kWarps-th tile of 16 keys, with a pipeline and a softmax of its own.
//   A lane owns a quarter of the logits and of the output of two vectors; see Fragment.
#pragma once

#include "key_stream.cuh"
#include "merge.cuh"
#include "products.cuh"
#include "softmax.cuh"

namespace lapa2 {

template <class Tiles, class T>
__device__ inline void load_queries(T* tile, const Params& p, const Work& work) {
  for (int i = warp_id(); i < kTileVectors; i += Tiles::kWarps) {
    const int vector = work.first_vector + i;
    const int head = work.kv_head * p.group() + vector / p.queries;
    const T* query = i < work.vectors ? p.q.at<T>(work.row, head, vector % p.queries) : nullptr;
#pragma unroll
    for (int pass = 0; pass < ceil_div(Tiles::kSize, kLanes); ++pass) {
      const int column = pass * kLanes + lane_id();
      if (column >= Tiles::kSize) continue;
      tile[i * Tiles::kPitch + column] = query && column < p.size ? query[column] : T{};
    }
  }
}

// Merges the warps' records into the result, or into the workspace if other splits are to come.
template <class Tiles>
__device__ inline void store_block(const float* records, const Params& p, const Work& work) {
  for (int i = warp_id(); i < work.vectors; i += Tiles::kWarps) {
    const MergedRecords merged(records + i * Tiles::kRecord, Tiles::kWarps,
                               Tiles::kWarpBytes / sizeof(float));
    const int64_t vector = p.first_vector(work.row, work.kv_head) + work.first_vector + i;
    if (p.splits > 1) {
      const int64_t record = vector * p.splits + work.split;
      merged.store_record(p.workspace + record * (kRecordOut + p.size), p.size);
      continue;
    }
    for (int column = lane_id(); column < Tiles::kSize; column += kLanes) {
      merged.store_result<typename Tiles::Element>(p, vector, column);
    }
  }
}

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kBlocks) decode_kernel(const Params p) {
  using T = typename Tiles::Element;
  T* const queries = reinterpret_cast<T*>(shared_memory());
  unsigned char* const all_stages = shared_memory() + Tiles::kTileBytes;
  unsigned char* const own_stages = all_stages + warp_id() * Tiles::kWarpBytes;

  const Work work(p, static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y));
  const int length = p.length(work.row);
  KeyStream<Tiles> stream(p, work.row, work.kv_head, split_range(length, p.splits, work.split),
                          reinterpret_cast<T*>(own_stages));
  RunningSoftmax<Tiles::kSize> softmax(p, work, length);
  load_queries<Tiles>(queries, p, work);
  __syncthreads();  // the query tile is whole

  for (; !stream.done(); stream.release()) {
    const KeyTile<T> tile = stream.acquire();
    if (!tile.live) continue;
    const auto dots = multiply_keys<Tiles>(queries, tile.keys);
    const auto weights = softmax.weigh(dots, tile.first, tile.live);
    add_values<Tiles>(softmax.out, weights, tile.values);
  }

  // The stages are free: tiles past the end have no live key, so no copy is in flight.
  softmax.store(reinterpret_cast<float*>(own_stages));
  __syncthreads();  // every warp's records are written
  store_block<Tiles>(reinterpret_cast<const float*>(all_stages), p, work);
}

}  // namespace lapa2
