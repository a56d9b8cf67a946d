// Message passing on rows of `heads` x `depth`, with products and sums in double.
#include "fold.cuh"

INLINE i64 wrapped(i64 index, i64 size) { return index < 0 ? index + size : index; }

struct Pooling {
  const VALUE *x, *weight;
  const i64* sources;
  VALUE* out;
  i64 rows, width, depth, weight_step;

  INLINE double empty() const { return 0; }
  INLINE double merged(double a, double b) const { return a + b; }
  INLINE void add(double& total, i64 at, i64 edge) const {
    i64 column = at - edge * width;
    double value = decode(x[wrapped(sources[edge], rows) * width + column]);
    total += value * decode(weight[edge * weight_step + column / depth]);
  }
  INLINE void finish(double total, i64 at) const { encode(out[at], total); }
};

// Targets that no edge reaches are not written.
KERNEL fold_rows(const i64* keys, const i64* order, const double* states, i64 count, i64 planes,
                 i64 size, i64 width, i64* next_keys, double* next_states,
                 const VALUE* x, i64 rows, i64 depth, const i64* sources, const VALUE* weight,
                 i64 weight_step, VALUE* out) {
  Pooling reducer = {x, weight, sources, out, rows, width, depth, weight_step};
  fold(reducer, keys, order, states, count, planes, size, width, next_keys, next_states);
}

// A team of neighbouring threads, a power of two up to a warp, owns one head of one edge.
KERNEL edge_products(const VALUE* x, i64 x_rows, const i64* sources, const VALUE* y, i64 y_rows,
                     const i64* targets, VALUE* out, i64 count, i64 heads, i64 depth, i64 team) {
  // Whole warps take each turn, as the shuffles need.
  FOR_EACH(thread, pieces(count * team, WARP) * WARP) {
    const i64 item = thread / team, member = thread - item * team;
    double total = 0;
    if (item < count) {
      const i64 edge = item / heads, head = item - edge * heads;
      const VALUE* a = x + (wrapped(sources[edge], x_rows) * heads + head) * depth;
      const VALUE* b = y + (wrapped(targets[edge], y_rows) * heads + head) * depth;
      for (i64 j = member; j < depth; j += team) total += double(decode(a[j])) * decode(b[j]);
    }
    for (int distance = team / 2; distance; distance /= 2)
      total += __shfl_xor_sync(WHOLE_WARP, total, distance);
    if (item < count && member == 0) encode(out[item], total);
  }
}
