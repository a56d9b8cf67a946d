// Copies from VALUE to TARGET with any strides. A thread owns elements of the target.
#include "functions.cuh"

// `axes` has three numbers for each, fastest first: its size, and its step in source and target.
INLINE void convert_all(const VALUE* source, TARGET* target, i64 count, const i64* axes, int rank) {
  FOR_EACH(element, count) {
    i64 rest = element, read = 0, write = 0;
#pragma unroll 4
    for (int axis = 0; axis < rank; ++axis) {
      i64 size = axes[3 * axis], further = rest < size ? 0 : rest / size;
      i64 coordinate = rest - further * size;
      read += coordinate * axes[3 * axis + 1];
      write += coordinate * axes[3 * axis + 2];
      rest = further;
    }
    cast(target[write], decode(source[read]));
  }
}

// Up to four axes come as arguments, which spares sending a table.
KERNEL convert(const VALUE* source, TARGET* target, i64 count,
               i64 size0, i64 from0, i64 to0, i64 size1, i64 from1, i64 to1,
               i64 size2, i64 from2, i64 to2, i64 size3, i64 from3, i64 to3) {
  const i64 axes[] = {size0, from0, to0, size1, from1, to1, size2, from2, to2, size3, from3, to3};
  convert_all(source, target, count, axes, 4);
}

KERNEL convert_by_table(const VALUE* source, TARGET* target, i64 count, const i64* axes, i64 rank) {
  convert_all(source, target, count, axes, rank);
}
