// Matrix products with a weight for each segment, in one launch however many segments there are.
//
// `keys` are the segment ids in sorted order. A block owns a TILE by TILE square of a result, and
// each of its threads SPAN by SPAN elements. DEPTH terms at a time go through shared memory.
#include "common.cuh"

constexpr int SPAN = 4, SIDE = TILE / SPAN, THREADS = SIDE * SIDE, DEPTH = 16;
// One more column puts the elements of a column in different banks.
typedef VALUE Panel[DEPTH][TILE + 1];

struct Square {
  VALUE sums[SPAN][SPAN];

  static INLINE int row(int i) { return threadIdx.x / SIDE * SPAN + i; }
  static INLINE int column(int j) { return threadIdx.x % SIDE + j * SIDE; }
  INLINE void add(const Panel& a, const Panel& b) {
#pragma unroll
    for (int k = 0; k < DEPTH; ++k)
      for (int i = 0; i < SPAN; ++i)
        for (int j = 0; j < SPAN; ++j) sums[i][j] += a[k][row(i)] * b[k][column(j)];
  }
  // Row r goes to the row at the place `top + r`, if that is before `bottom`.
  INLINE void write(VALUE* out, const i64* order, i64 top, i64 bottom, i64 left, i64 width) const {
    for (int i = 0; i < SPAN; ++i)
      for (int j = 0; j < SPAN; ++j)
        if (top + row(i) < bottom && left + column(j) < width)
          out[row_at(order, top + row(i)) * width + left + column(j)] = sums[i][j];
  }
};

// DEPTH rows of a matrix, from the place `top` on. What lies outside it is 0.
INLINE void read(Panel& panel, const VALUE* matrix, const i64* order, i64 top, i64 bottom, i64 left,
                 i64 width) {
  for (int at = threadIdx.x; at < DEPTH * TILE; at += THREADS) {
    const i64 place = top + at / TILE, column = left + at % TILE;
    const bool inside = place < bottom && column < width;
    panel[at / TILE][at % TILE] = inside ? matrix[row_at(order, place) * width + column] : 0;
  }
}

// A block takes TILE places, and goes through the segments that it finds there.
KERNEL __launch_bounds__(THREADS)
multiply_rows(const i64* keys, const i64* order, i64 count, i64 size, i64 depth, i64 width,
              const VALUE* x, const VALUE* weight, VALUE* out) {
  __shared__ Panel a, b;
  const i64 across = pieces(width, TILE);
  for (i64 tile = blockIdx.x; tile < pieces(count, TILE) * across; tile += gridDim.x) {
    const i64 first = tile / across * TILE, last = lesser(first + TILE, count);
    const i64 left = tile % across * TILE;
    for (i64 start = first, end; start < last; start = end) {
      const i64 key = keys[start];
      end = lower_bound(keys, start, last, key + 1);
      Square square = {};
      for (i64 k = 0; key < size && k < depth; k += DEPTH) {
        for (int at = threadIdx.x; at < DEPTH * TILE; at += THREADS) {
          const i64 place = start + at / DEPTH, term = k + at % DEPTH;
          const bool inside = place < end && term < depth;
          a[at % DEPTH][at / DEPTH] = inside ? x[row_at(order, place) * depth + term] : 0;
        }
        read(b, weight + key * depth * width, nullptr, k, depth, left, width);
        __syncthreads();
        if (start + Square::row(0) < end) square.add(a, b);
        __syncthreads();
      }
      square.write(out, order, start, end, left, width);
    }
  }
}

// The places are cut after every PART_ROWS. A segment's rows up to its first cut go to `out`, and
// those after each further cut to that cut's matrix in `partials`.
KERNEL __launch_bounds__(THREADS)
add_outer_products(const i64* keys, const i64* order, i64 count, i64 size, i64 height, i64 width,
                   const VALUE* x, const VALUE* y, VALUE* out, VALUE* partials) {
  __shared__ Panel a, b;
  const i64 across = pieces(width, TILE), tiles = pieces(height, TILE) * across;
  const i64 parts = size + pieces(count, PART_ROWS) - 1;
  for (i64 tile = blockIdx.x; tile < parts * tiles; tile += gridDim.x) {
    const i64 part = tile / tiles, top = tile % tiles / across * TILE, left = tile % across * TILE;
    const bool is_first = part < size;
    const i64 start = is_first ? lower_bound(keys, 0, count, part) : (part - size + 1) * PART_ROWS;
    const i64 key = is_first ? part : keys[start];
    if (!is_first && (key == size || keys[start - 1] != key)) continue;
    const i64 cut = lesser((start / PART_ROWS + 1) * PART_ROWS, count);
    const i64 end = lower_bound(keys, start, cut, key + 1);
    Square square = {};
    for (i64 place = start; place < end; place += DEPTH) {
      read(a, x, order, place, end, top, height);
      read(b, y, order, place, end, left, width);
      __syncthreads();
      square.add(a, b);
      __syncthreads();
    }
    VALUE* result = is_first ? out + part * height * width : partials + (part - size) * height * width;
    square.write(result, nullptr, top, height, left, width);
  }
}

// A thread owns one element of the segment, if any, whose first cut this is.
KERNEL merge_parts(const i64* keys, i64 count, i64 size, i64 elements, const VALUE* partials,
                   VALUE* out) {
  FOR_EACH(at, (pieces(count, PART_ROWS) - 1) * elements) {
    const i64 before = at / elements * PART_ROWS, key = keys[before + PART_ROWS];
    if (key == size || keys[before + PART_ROWS - 1] != key) continue;
    if (before > 0 && keys[before - 1] == key) continue;
    VALUE& result = out[key * elements + at % elements];
    double sum = result;
    for (i64 cut = before + PART_ROWS, from = at; cut < count && keys[cut] == key;
         cut += PART_ROWS, from += elements)
      sum += partials[from];
    result = sum;
  }
}
