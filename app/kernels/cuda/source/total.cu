// Sums of VALUE along the middle axis of (outer, length, inner), in float64, stored as TARGET.
#include "functions.cuh"

// The axis is cut into `parts`, and `out` is (outer, parts, inner). A team of `sharers` x `columns`
// lanes, both powers of two, owns a part of some columns. Neighbours read neighbouring elements.
KERNEL sum_parts(const VALUE* __restrict__ x, const VALUE* __restrict__ factors, TARGET* out,
                 i64 outer, i64 length, i64 inner, i64 parts, i64 sharers, i64 columns,
                 i64 divisor) {
  const int team = sharers * columns, teams = WARP / team, member = threadIdx.x % team;
  const i64 tiles = pieces(inner, columns), rows = pieces(pieces(length, parts), sharers) * sharers;
  FOR_EACH_WARP(warp, pieces(outer * parts * tiles, teams)) {
    i64 plane = warp * teams + threadIdx.x % WARP / team;
    const i64 column = divided(plane, tiles) * columns + member % int(columns);
    const i64 part = divided(plane, parts), sharer = member / int(columns);
    const bool real = plane < outer && column < inner;
    const i64 end = real ? lesser(part * rows + rows, length) : 0;
    const i64 first = plane * length * inner + column;
    double total = 0;
    if (factors) {
#pragma unroll 4
      for (i64 row = part * rows + sharer; row < end; row += sharers)
        total += double(decode(x[first + row * inner])) * decode(factors[first + row * inner]);
    } else {
#pragma unroll 8
      for (i64 row = part * rows + sharer; row < end; row += sharers)
        total += decode(x[first + row * inner]);
    }
    for (int distance = columns; distance < team; distance *= 2) total += exchanged(total, distance);
    if (real && sharer == 0)
      encode(out[(plane * parts + part) * inner + column], divisor == 1 ? total : total / divisor);
  }
}
