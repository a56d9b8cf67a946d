// Reduces the rows of each key, with equal work for every thread whatever the sizes of the groups.
//
// The places, sorted by key, are cut into runs of RUN. A thread owns one column of one run. It
// finishes each group that lies wholly in its run. What it has of the two groups at its ends goes
// to two slots, and all slots form a shorter sorted sequence for the next launch. So each group is
// finished once, in an order that follows from the input alone, and no atomics are needed.
#pragma once
#include "common.cuh"

constexpr i64 NO_KEY = -1;

// A Reducer has a State, and: empty(), add(state, source offset, row), merged(earlier, later), and
// finish(state, result offset). Keys outside [0, size) are skipped. `states` is null at first.
template <class Reducer, class State>
INLINE void fold(const Reducer& reducer, const i64* keys, const i64* order, const State* states,
                 i64 count, i64 planes, i64 size, i64 width, i64* next_keys, State* next_states) {
  static_assert(sizeof(State) <= STATE_BYTES, "the launch code allocates too little");
  const i64 runs = pieces(count, RUN);
  FOR_EACH(thread, planes * runs * width) {
    const i64 column = thread % width, run = thread / width % runs, plane = thread / width / runs;
    const i64 start = run * RUN, end = lesser(start + RUN, count);
    const i64 head = start > 0 && keys[start - 1] == keys[start] ? keys[start] : NO_KEY;
    const i64 tail = end < count && keys[end] == keys[end - 1] ? keys[end] : NO_KEY;
    State head_state = reducer.empty(), tail_state = reducer.empty(), state = reducer.empty();

    for (i64 place = start; place < end; ++place) {
      const i64 key = keys[place];
      if (u64(key) >= u64(size)) continue;
      const i64 row = row_at(order, place), at = (plane * count + row) * width + column;
      if (states) state = reducer.merged(state, states[at]);
      else reducer.add(state, at, row);
      if (place + 1 < end && keys[place + 1] == key) continue;

      if (key == head) head_state = state;
      else if (key == tail) tail_state = state;
      else reducer.finish(state, (plane * size + key) * width + column);
      state = reducer.empty();
    }

    if (runs == 1) continue;
    next_states[(plane * 2 * runs + 2 * run) * width + column] = head_state;
    next_states[(plane * 2 * runs + 2 * run + 1) * width + column] = tail_state;
    if (plane == 0 && column == 0) {
      next_keys[2 * run] = head;
      next_keys[2 * run + 1] = tail;
    }
  }
}
