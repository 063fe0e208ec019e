// Split-KV decode attention with a bias on spans of keys.
//
//   A block owns one split of the keys of one KV head, and up to 16 of the vectors (queries of
//   query heads) that read them. So the cache is read once for a whole group; see Work. A warp owns
//   every kWarps-th tile of 16 keys, with a pipeline and a softmax of its own. A lane owns a
//   quarter of the logits and of the output of two vectors; see Fragment.
#pragma once

#include "key_stream.cuh"
#include "merge.cuh"
#include "products.cuh"
#include "softmax.cuh"
#include "vectors.cuh"

namespace lapa2 {

// The main loop. It stops at a tile that holds a dead key or an edge, or that raises the max.
template <class Tiles, class T>
__device__ inline void attend_to_stretch(const Params& p, const T* queries,
                                         KeyStream<Tiles>& stream,
                                         RunningSoftmax<Tiles::kSize>& softmax) {
  Stretch stretch = softmax.stretch_from(stream.first());
#pragma unroll 1
  while (stream.is_whole() && stream.first() + kTileKeys <= stretch.keys.end) {
    const KeyTile<T> tile = stream.acquire();
    auto scores = multiply_keys<Tiles>(queries, tile.keys);
    if (!stretch.weigh(scores, p.scale)) break;
    add_values<Tiles>(softmax.out, scores, tile.values);
    stream.template release<true>();
  }
  softmax.add(stretch);
}

template <class Tiles, class T>
__device__ inline void attend_to_any_tile(const T* queries, KeyStream<Tiles>& stream,
                                          RunningSoftmax<Tiles::kSize>& softmax) {
  const KeyTile<T> tile = stream.acquire();
  if (stream.live()) {
    auto scores = multiply_keys<Tiles>(queries, tile.keys);
    softmax.weigh(scores, stream.first(), stream.live());
    add_values<Tiles>(softmax.out, scores, tile.values);
  }
  stream.template release<false>();
}

// Merges the warps' records into the result, or into the workspace if other blocks have more.
template <class Tiles>
__device__ inline void store_block(const float* records, const Params& p, const Work& work) {
#pragma unroll 1
  for (int i = warp_id(); i < work.vectors; i += Tiles::kWarps) {
    const WarpRecords<Tiles> merged(records + i * Tiles::kRecord);
    const int vector = p.number(work.vector(p, i));
    if (needs_merge(p)) {
      merged.store_record(record_at(p, vector, work.pass, work.record), p.size);
    } else {
      merged.store_result(p, vector);
    }
  }
}

__device__ inline void store_empty_records(const Params& p, const Work& work) {
  const int i = static_cast<int>(threadIdx.x);
  if (i >= work.vectors || !has_pass(p, work.vector(p, i), work.pass)) return;
  float* record = record_at(p, p.number(work.vector(p, i)), work.pass, work.record);
  record[kRecordMax] = -INFINITY, record[kRecordSum] = 0.f;
}

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, Tiles::kBlocks)
    decode_kernel(const __grid_constant__ Params p) {
  using T = typename Tiles::Element;
  T* const queries = reinterpret_cast<T*>(shared_memory());
  Scope* const scopes = reinterpret_cast<Scope*>(shared_memory() + Tiles::kTileBytes);
  unsigned char* const all_stages = shared_memory() + Tiles::kVectorBytes;
  unsigned char* const own_stages = all_stages + warp_id() * Tiles::kWarpBytes;

  if (needs_merge(p)) start_next_kernel();
  const Work work(p, {p.plan, static_cast<int>(blockIdx.x)});
  const KeyRange range = split_range(keys_of_block(p, work), work.part, work.split);
  if (range.empty() && needs_merge(p)) return store_empty_records(p, work);

  KeyStream<Tiles> stream(p, work, range, reinterpret_cast<T*>(own_stages));
  RunningSoftmax<Tiles::kSize> softmax(p, scopes);
  load_vectors<Tiles>(queries, scopes, p, work);
  __syncthreads();  // the query tile is whole

  const bool has_stretches = stream.is_aligned() && p.softcap == 0.f;
#pragma unroll 1
  while (!stream.done()) {
    attend_to_any_tile(queries, stream, softmax);
    if (has_stretches && stream.is_whole()) attend_to_stretch(p, queries, stream, softmax);
  }

  // The stages are free: tiles past the end have no live key, so no copy is in flight.
  softmax.store(reinterpret_cast<float*>(own_stages), work.vectors);
  __syncthreads();  // every warp's records are written
  store_block<Tiles>(reinterpret_cast<const float*>(all_stages), p, work);
}

}  // namespace lapa2
