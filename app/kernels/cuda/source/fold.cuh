// Reduces the rows of each key, with equal work for every thread whatever the sizes of the groups.
//
// The places, sorted by key, are cut into runs. The owner of a run finishes each group that lies
// wholly in it. Its partial results for the groups at its two ends go to two slots, and all slots
// form a shorter sorted sequence for the next launch. So each group is finished once, in an order
// that follows from the input alone, and no atomics are needed.
#pragma once
#include "common.cuh"

constexpr i64 NO_KEY = -1;
// Rows up to NARROW wide are scanned by a warp, if their states are small enough to shuffle.
constexpr int NARROW = 16, SCANNED_STATE = 40, SMALL_STATE = 16;

template <class Reducer, class State> struct Fold {
  const Reducer& reducer;
  const i64 *keys, *order;
  const State* states;
  i64 count, length, planes, size, width;
  i64* next_keys;
  State* next_states;

  // `head` and `tail` are the keys of the groups that go on before and after it.
  struct Run { i64 plane, number, start, end, head, tail; };

  INLINE i64 runs() const { return pieces(count, length); }
  INLINE Run run_of(i64 unit) const {
    const i64 plane = planes == 1 ? 0 : unit / runs(), number = unit - plane * runs();
    const i64 start = number * length, end = lesser(start + length, count);
    const i64 head = start > 0 && keys[start - 1] == keys[start] ? keys[start] : NO_KEY;
    const i64 tail = end < count && keys[end] == keys[end - 1] ? keys[end] : NO_KEY;
    return {plane, number, start, end, head, tail};
  }
  INLINE State& slot(const Run& run, int which, i64 column) const {
    return next_states[((run.plane * runs() + run.number) * 2 + which) * width + column];
  }
  // A group that covers the whole run goes to the first slot, and leaves the second one empty.
  INLINE void label(const Run& run, i64 column) const {
    if (runs() == 1) return;
    if (run.head == run.tail) slot(run, 1, column) = reducer.empty();
    if (run.plane > 0 || column > 0) return;
    next_keys[2 * run.number] = run.head;
    next_keys[2 * run.number + 1] = run.tail;
  }
  INLINE void add(State& state, const Run& run, i64 row, i64 column) const {
    const i64 at = (run.plane * count + row) * width + column;
    if (states) state = reducer.merged(state, states[at]);
    else reducer.add(state, at, row);
  }
  // After the run's last row of this key.
  INLINE void close(const State& state, const Run& run, i64 key, i64 column) const {
    if (key == run.head || key == run.tail) slot(run, key != run.head, column) = state;
    else reducer.finish(state, (run.plane * size + key) * width + column);
  }

  // A thread owns COLUMNS columns of a run, and neighbouring threads have neighbouring columns.
  template <int COLUMNS> INLINE void by_columns() const {
    const i64 across = pieces(width, COLUMNS);
    FOR_EACH(thread, planes * runs() * across) {
      const Run run = run_of(thread / across);
      const i64 first = thread % across;
      State held[COLUMNS];
#pragma unroll
      for (int k = 0; k < COLUMNS; ++k) {
        held[k] = reducer.empty();
        if (first + k * across < width) label(run, first + k * across);
      }
      for (i64 place = run.start; place < run.end; ++place) {
        const i64 key = keys[place], row = row_at(order, place);
        if (u64(key) >= u64(size)) continue;
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k)
          if (first + k * across < width) add(held[k], run, row, first + k * across);
        if (place + 1 < run.end && keys[place + 1] == key) continue;
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) {
          if (first + k * across < width) close(held[k], run, key, first + k * across);
          held[k] = reducer.empty();
        }
      }
    }
  }

  // A warp owns a run, and reads several neighbouring rows in each step. A segmented scan leaves
  // each group's state in the lanes of its last row.
  INLINE void by_scan() const {
    int columns = 1;
    while (columns < width) columns *= 2;
    const int lane = threadIdx.x % WARP, column = lane % columns, line = lane / columns;
    FOR_EACH_WARP(unit, planes * runs()) {
      const Run run = run_of(unit);
      if (lane < width) label(run, column);
      State state = reducer.empty();
      for (i64 step = run.start; step < run.end; step += WARP / columns) {
        const i64 place = step + line, key = place < run.end ? keys[place] : NO_KEY;
        const bool counts = u64(key) < u64(size) && column < width;
        const bool continues = counts && place > run.start && keys[place - 1] == key;
        state = shuffled(state, WARP - columns + column);
        if (line > 0 || !continues) state = reducer.empty();
        if (counts) add(state, run, row_at(order, place), column);
        // Whether the group has rows in this step that the lane's state still lacks.
        bool open = continues && line > 0;
        for (int distance = columns; distance < WARP; distance *= 2) {
          const State earlier = shuffled(state, lane - distance);
          const bool still_open = shuffled(open, lane - distance);
          if (open) state = reducer.merged(earlier, state);
          open = open && still_open;
        }
        if (counts && (place + 1 == run.end || keys[place + 1] != key))
          close(state, run, key, column);
      }
    }
  }
};

// A Reducer has a State, and: empty(), add(state, source offset, row), merged(earlier, later), and
// finish(state, result offset). Keys outside [0, size) are skipped. `states` is null at first.
template <class Reducer, class State>
INLINE void fold(const Reducer& reducer, const i64* keys, const i64* order, const State* states,
                 i64 count, i64 run, i64 planes, i64 size, i64 width, i64* next_keys,
                 State* next_states) {
  static_assert(sizeof(State) <= STATE_BYTES, "the launch code allocates too little");
  const Fold<Reducer, State> all = {reducer, keys, order, states,    count,      run,
                                    planes,  size, width, next_keys, next_states};
  if (STATE_BYTES <= SCANNED_STATE && width <= NARROW) all.by_scan();
  else all.template by_columns<STATE_BYTES <= SMALL_STATE ? 4 : 1>();
}
