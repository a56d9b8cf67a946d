// The rows with the greatest values in each segment. A thread holds up to HELD of them.
#include "fold.cuh"

// A value as an integer that is lower the better the value is. NaN is best, and -0 equals 0.
INLINE int64 rank_of(int64 value, bool smallest) { return smallest ? value : ~value; }
INLINE int32 rank_of(float32 value, bool smallest) {
  const int32 size = __float_as_uint(value) & 0x7fffffff;
  return value != value ? ~0x7fffffff : (value < 0) == smallest ? -size : size;
}
INLINE int64 rank_of(float64 value, bool smallest) {
  const int64 most = 0x7fffffffffffffff, size = __double_as_longlong(value) & most;
  return value != value ? ~most : (value < 0) == smallest ? -size : size;
}
typedef decltype(rank_of(VALUE(), false)) Rank;

struct Leader { Rank rank; i64 row; };
struct State { Leader leaders[HELD]; };

struct Leading {
  const VALUE* x;
  i64* out;
  i64 rows, k, width;
  bool smallest;

  INLINE State empty() const {
    State state;
    for (int at = 0; at < HELD; ++at) state.leaders[at] = {Rank(~0ull >> (65 - 8 * sizeof(Rank))), rows};
    return state;
  }
  // Each place is named by a constant once this is unrolled, so all stay in registers.
  INLINE void admit(State& state, Leader other) const {
#pragma unroll
    for (int at = 0; at < HELD; ++at) {
      const Leader own = state.leaders[at];
      if (other.rank < own.rank || (other.rank == own.rank && other.row < own.row)) {
        state.leaders[at] = other;
        other = own;
      }
    }
  }
  INLINE void add(State& state, i64 at, i64 row) const { admit(state, {rank_of(x[at], smallest), row}); }
  INLINE State merged(State a, State b) const {
#pragma unroll
    for (int at = 0; at < HELD; ++at) admit(a, b.leaders[at]);
    return a;
  }
  INLINE void finish(State state, i64 position) const {
    i64* result = out + position / width * k * width + position % width;
#pragma unroll
    for (int at = 0; at < HELD; ++at)
      if (at < k) result[at * width] = state.leaders[at].row;
  }
};

KERNEL fill_rows(i64* out, i64 count, i64 row) { FOR_EACH(at, count) out[at] = row; }

KERNEL fold_rows(const i64* keys, const i64* order, const State* states, i64 count, i64 run,
                 i64 planes, i64 size, i64 width, i64* next_keys, State* next_states,
                 const VALUE* x, i64* out, i64 rows, i64 k, i64 smallest) {
  Leading reducer = {x, out, rows, k, width, smallest != 0};
  fold(reducer, keys, order, states, count, run, planes, size, width, next_keys, next_states);
}

KERNEL find_ranks(const VALUE* x, i64 count, i64 smallest, Rank* ranks) {
  FOR_EACH(row, count) ranks[row] = rank_of(x[row], smallest);
}

// `order` lists the rows by key, and those of one key by rank.
KERNEL take_leaders(const i64* keys, const i64* order, i64 count, i64 size, i64 k, i64* out) {
  FOR_EACH(at, size * k) {
    const i64 key = at / k, place = lower_bound(keys, 0, count, key) + at % k;
    out[at] = place < count && keys[place] == key ? order[place] : count;
  }
}
