// Index arithmetic and grouping, all on int64. A thread owns elements unless a kernel says more.
#include "common.cuh"

INLINE u64 greater(u64 a, u64 b) { return a > b ? a : b; }

// `bias` maps the values to unsigned ones in the same order. `found` starts as zeros, and ends with
// the greatest and the complement of the least. Integer atomics give one answer in any order.
KERNEL find_bounds(const i64* values, i64 count, i64 bias, u64* found) {
  u64 high = 0, low = 0;
  FOR_EACH(i, count) {
    u64 value = values[i] ^ bias;
    high = greater(high, value);
    low = greater(low, ~value);
  }
  for (int distance = WARP / 2; distance; distance /= 2) {
    high = greater(high, __shfl_xor_sync(WHOLE_WARP, high, distance));
    low = greater(low, __shfl_xor_sync(WHOLE_WARP, low, distance));
  }
  if (threadIdx.x % WARP == 0) {
    atomicMax(found, high);
    atomicMax(found + 1, low);
  }
}

// In place, from checked indices to offsets along their axis. An ignored one becomes `end`.
KERNEL start_positions(i64* positions, i64 count, i64 size, i64 step, i64 ignoring, i64 ignored,
                       i64 end) {
  FOR_EACH(i, count) {
    i64 index = positions[i];
    positions[i] = ignoring && index == ignored ? end : (index < 0 ? index + size : index) * step;
  }
}

// Adds each element's own coordinate on another axis, which repeats every `below` elements.
KERNEL add_coordinate(i64* positions, i64 count, i64 below, i64 size, i64 step, i64 end) {
  FOR_EACH(i, count) if (positions[i] != end) positions[i] += i / below % size * step;
}

// The flat position in (outer, size, inner) of each entry of an index (outer, length, inner).
KERNEL find_targets(const i64* index, i64* targets, i64 outer, i64 length, i64 inner, i64 size,
                    i64 padded, i64* fault) {
  FOR_EACH(i, outer * length * inner) {
    i64 position = resolve(index[i], size, padded, fault);
    i64 flat = (i / inner / length * size + position) * inner + i % inner;
    targets[i] = position == size ? outer * size * inner : flat;
  }
}

// The positions that an index means, taken in `order`.
KERNEL find_positions(const i64* index, const i64* order, int32* positions, i64 count, i64 size,
                      i64 padded, i64* fault) {
  FOR_EACH(place, count)
    positions[place] = resolve(index[row_at(order, place)], size, padded, fault);
}

// For each number below `groups`, the first place of the sorted `keys` that holds no less.
KERNEL find_offsets(const i64* keys, i64 count, i64* offsets, i64 groups) {
  FOR_EACH(group, groups) offsets[group] = lower_bound(keys, 0, count, group);
}

// For `keys` (rank, count) taken in `order`: 1 where a new key begins, if `starts` is given.
// `notes[0]` is set if the keys ever descend, and `notes[1]` if one repeats.
KERNEL mark_starts(const i64* keys, i64 rank, i64 count, const i64* order, i64* starts,
                   i64* notes) {
  FOR_EACH(place, count) {
    bool differs = place == 0;
    for (i64 row = 0; row < rank && !differs; ++row) {
      const i64* key = keys + row * count;
      i64 previous = key[row_at(order, place - 1)], current = key[row_at(order, place)];
      differs = current != previous;
      if (current < previous) notes[0] = 1;
    }
    if (!differs) notes[1] = 1;
    if (starts) starts[place] = differs;
  }
}

// `numbers` counts the groups from 1 along the places. This gives each group's first row and first
// place, and each row's group, all from 0. `offsets` ends with `count`.
KERNEL describe_groups(const i64* numbers, const i64* order, i64 count, i64* first, i64* offsets,
                       i64* inverse) {
  FOR_EACH(place, count) {
    i64 group = numbers[place] - 1, row = row_at(order, place);
    inverse[row] = group;
    if (place == 0 || numbers[place - 1] != numbers[place]) {
      first[group] = row;
      offsets[group] = place;
    }
    if (place == count - 1) offsets[group + 1] = count;
  }
}

KERNEL find_sizes(const i64* offsets, i64 groups, i64* sizes) {
  FOR_EACH(group, groups) sizes[group] = offsets[group + 1] - offsets[group];
}

KERNEL invert(const i64* order, i64 count, i64* inverse) {
  FOR_EACH(place, count) inverse[order[place]] = place;
}

KERNEL label_rows(const i64* offsets, i64 groups, i64 count, i64* ids) {
  FOR_EACH(row, count) ids[row] = lower_bound(offsets, 1, groups + 1, row + 1) - 1;
}

KERNEL set_bytes(uint8* bytes, i64 count, i64 word) { FOR_EACH(i, count) bytes[i] = word >> 8 * i; }
