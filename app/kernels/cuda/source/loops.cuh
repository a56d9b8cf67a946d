// What generated edge loops are made of: their tasks, their accumulators, and the merge of parts.
//
// A place is a row's position in the order of the groups. A warp takes one task at a time, which
// is a range of places. A group of more than PART rows is heavy, and is cut at each multiple of
// PART. Its parts leave partial results, which a second kernel merges in a fixed order.
#pragma once
#include "functions.cuh"

constexpr i64 WHOLE_GROUP = -1;

// `slot` is where its partial results go, or WHOLE_GROUP.
struct Task { i64 group, start, end, slot; };

// `keys` has each place's group, and `offsets` each group's first place.
// The first tasks are the parts that start at each cut, and have the odd slots. Then come the
// groups. Of a heavy one that is only its head, whose slot is the one before that of its first cut.
template <i64 PART>
INLINE Task task_of(i64 number, i64 cuts, const i64* keys, const i64* offsets) {
  const bool at_cut = number < cuts;
  const i64 group = at_cut ? keys[number * PART] : number - cuts;
  const i64 start = offsets[group], end = offsets[group + 1];
  const bool heavy = end - start > PART;
  if (at_cut && !heavy) return {-1, 0, 0, WHOLE_GROUP};
  if (at_cut) return {group, number * PART, lesser(number * PART + PART, end), 2 * number + 1};
  if (!heavy) return {group, start, end, WHOLE_GROUP};
  return {group, start, pieces(start, PART) * PART, 2 * pieces(start, PART)};
}

template <bool mean> struct RunningSum {
  double total = 0;
  template <class T> INLINE void add(T value) { total += double(decode(value)); }
  INLINE void merge(RunningSum other) { total += other.total; }
  INLINE double result(i64 rows) const { return mean && rows > 1 ? total / rows : total; }
};

// NaN beats every number, and ties with NaN.
template <class T, bool greatest> struct RunningExtreme {
  T best = greatest ? -infinity() : infinity();
  int ties = 0;
  INLINE void add(T value) { merge({value, 1}); }
  INLINE void merge(RunningExtreme other) {
    const bool is_nan = other.best != other.best, was_nan = best != best;
    const bool beats = (greatest ? other.best > best : other.best < best) || (is_nan && !was_nan);
    ties = beats ? other.ties : ties + (is_nan || other.best == best ? other.ties : 0);
    best = beats ? other.best : best;
  }
  INLINE T result(i64 rows) const { return rows ? best : 0; }
};

// Merges the accumulators of all lanes that are a multiple of `team` apart.
template <int team, class Running> INLINE void over_warp(Running& own) {
#pragma unroll
  for (int distance = team; distance < WARP; distance *= 2) own.merge(exchanged(own, distance));
}

// The cuts within a heavy group. `count` is 0 unless `cut` is the first of them.
struct Cuts { i64 group, rows, first, count; };

template <i64 PART> INLINE Cuts cuts_from(i64 cut, const i64* keys, const i64* offsets) {
  const i64 group = keys[cut * PART], start = offsets[group], end = offsets[group + 1];
  const bool leads = end - start > PART && cut == pieces(start, PART);
  return {group, end - start, cut, leads ? pieces(end, PART) - cut : 0};
}

// For a whole warp, whose lanes share the parts of one column.
template <class Running>
INLINE Running over_parts(const Running* partials, Cuts cuts, i64 width, i64 column) {
  const int lane = threadIdx.x % WARP;
  Running own;
  if (lane == 0) own = partials[2 * cuts.first * width + column];
  for (i64 cut = cuts.first + lane; cut < cuts.first + cuts.count; cut += WARP)
    own.merge(partials[(2 * cut + 1) * width + column]);
  over_warp<1>(own);
  return own;
}
