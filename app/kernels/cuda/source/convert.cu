// Copies from VALUE to TARGET with any strides. A thread owns elements of the target.
#include "common.cuh"

constexpr int RANK = 4;

// Axes are given fastest first, each as its size and its step in the source and in the target.
KERNEL convert(const VALUE* source, TARGET* target, i64 count,
               i64 size0, i64 from0, i64 to0, i64 size1, i64 from1, i64 to1,
               i64 size2, i64 from2, i64 to2, i64 size3, i64 from3, i64 to3) {
  const i64 sizes[RANK] = {size0, size1, size2, size3};
  const i64 from[RANK] = {from0, from1, from2, from3}, to[RANK] = {to0, to1, to2, to3};
  FOR_EACH(element, count) {
    i64 rest = element, read = 0, write = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      i64 further = rest < sizes[axis] ? 0 : rest / sizes[axis];
      i64 coordinate = rest - further * sizes[axis];
      read += coordinate * from[axis];
      write += coordinate * to[axis];
      rest = further;
    }
    encode(target[write], decode(source[read]));
  }
}
