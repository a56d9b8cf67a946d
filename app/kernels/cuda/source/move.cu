// Kernels that only move items. VALUE is an unsigned type of the item's size, up to 128 bits.
#include "common.cuh"

// A thread owns items of the result (outer, count, inner). The index has one entry for each of
// `index_planes` x count x `index_columns`, where either of those may be 1.
KERNEL gather(const VALUE* x, const i64* index, VALUE* out, i64 total, i64 size, i64 count,
              i64 inner, i64 index_planes, i64 index_columns, i64 padded, i64* fault) {
  FOR_EACH(item, total) {
    i64 row = inner == 1 ? item : item / inner, column = item - row * inner;
    i64 plane = row < count ? 0 : row / count;
    i64 entry = index_columns > 1 ? item : index_planes > 1 ? row : row - plane * count;
    i64 position = resolve(index[entry], size, padded, fault);
    out[item] = position == size ? VALUE{} : x[(plane * size + position) * inner + column];
  }
}

constexpr int TILE = 32;

// A block owns tiles, which it reads along `rows` and writes along `columns`, both coalesced.
KERNEL transpose(const VALUE* source, VALUE* target, i64 columns, i64 source_step, i64 rows,
                 i64 target_step, i64 planes, i64 source_plane, i64 target_plane) {
  // The odd pitch spreads a column over all banks.
  __shared__ VALUE tile[TILE][TILE + 1];
  const int lane = threadIdx.x % TILE, first = threadIdx.x / TILE, step = blockDim.x / TILE;
  const i64 across = pieces(columns, TILE), down = pieces(rows, TILE);
  for (i64 number = blockIdx.x; number < planes * down * across; number += gridDim.x) {
    i64 left = number % across * TILE, top = number / across % down * TILE;
    i64 plane = number / across / down;
    for (int line = first; line < TILE; line += step)
      if (top + lane < rows && left + line < columns)
        tile[line][lane] = source[plane * source_plane + (left + line) * source_step + top + lane];
    __syncthreads();  // The tile is whole.
    for (int line = first; line < TILE; line += step)
      if (top + line < rows && left + lane < columns)
        target[plane * target_plane + (top + line) * target_step + left + lane] = tile[lane][line];
    __syncthreads();  // The tile has been read.
  }
}
