// Softmax along the middle axis of (outer, length, inner).
//
// A team of threads owns a slice, and each holds HELD of its values in registers. So the slice is
// read once and written once. A longer one goes in parts, and is read twice: for the parts'
// summaries, and again once those are joined.
//
// With ACROSS, neighbouring threads have neighbouring slices, as an inner axis needs. Otherwise
// they share a row, and move PACK values at a time: 128 bits where the rows are aligned.
#include "softmax.cuh"

struct alignas(PACK * sizeof(VALUE)) Pack { VALUE values[PACK]; };

struct Highest {
  template <class T> INLINE T operator()(T a, T b) const { return b > a ? b : a; }
};
struct Plus {
  template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};

// Every thread of the block must call this. All members of a team get the same bits.
template <class T, class Combine> INLINE T over_team(T value, int team, Combine combine) {
  __shared__ T shared[LARGEST_TEAM];
  const int thread = threadIdx.x, slots = blockDim.x / team;
  const int step = ACROSS ? slots : WARP, shares = ACROSS ? team : team / WARP;
  if (!ACROSS)
    for (int distance = 1; distance < team && distance < WARP; distance *= 2)
      value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
  if (shares <= 1) return value;

  shared[thread] = value;
  __syncthreads();  // All shares are there.
  const int first = ACROSS ? thread % slots : thread / team * team;
  value = shared[first];
#pragma unroll 2
  for (int share = 1; share < shares; ++share) value = combine(value, shared[first + share * step]);
  __syncthreads();  // All have read them.
  return value;
}

// With `parts_out` this only sums up each part. With `slices_in` it takes the sums from there.
// The grid covers all slices, since a loop would keep every offset in a register.
// Two of the largest blocks fit a multiprocessor if a thread has at most 64 registers.
KERNEL __launch_bounds__(LARGEST_TEAM, sizeof(Real) == 4 ? 2 : 1)
normalise(const VALUE* x, const VALUE* grad_out, VALUE* out, VALUE* grad_x, i64 slices,
          i64 length, i64 inner, i64 team_size, i64 zero_masked, Summary* parts_out,
          const Summary* slices_in) {
  const int team = team_size, slots = blockDim.x / team;
  const int member = ACROSS ? threadIdx.x / slots : threadIdx.x % team;
  const int slot = ACROSS ? threadIdx.x % slots : threadIdx.x / team;
  const i64 parts = pieces(length, team * HELD), units = slices * parts;
  const i64 stride = ACROSS ? inner : 1;

  const i64 unit = i64(blockIdx.x) * slots + slot, part = parts == 1 ? 0 : unit / slices;
  const i64 slice = unit - part * slices, skipped = part * team * HELD;
  const i64 summary = slices_in ? slice : slice * parts + part;
  const i64 begin = ACROSS ? slice / inner * length * inner + slice % inner : slice * length;
  const int count = unit < units ? lesser(length - skipped, team * HELD) : 0;
  // How many packs the thread has, and the offset of the first.
  const int packs = (count / PACK + team - 1 - member) / team;
  i64 step = team * PACK * stride, at = begin + (skipped + member * PACK) * stride;

  // All loads go out before the first is used. What lies past the end adds nothing to any sum.
  Real held[HELD], grads[HELD];
#pragma unroll
  for (int k = 0; k < HELD / PACK; ++k, at += step) {
    Pack read, grad = {};
#pragma unroll
    for (VALUE& value : read.values) encode(value, form == (SAVED | GRADIENT) ? 0 : -infinity());
    if (k < packs) read = *reinterpret_cast<const Pack*>(x + at);
    if (k < packs && form & GRADIENT) grad = *reinterpret_cast<const Pack*>(grad_out + at);
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      held[k * PACK + i] = decode(read.values[i]);
      grads[k * PACK + i] = decode(grad.values[i]);
    }
  }

  Real top = no_summary().top;
#pragma unroll
  for (int k = 0; k < HELD; ++k)
    // This passes over NaN, which spoils the slice through its term anyway.
    if (!(form & SAVED) && held[k] > top) top = held[k];
  if (slices_in) top = count ? slices_in[summary].top : 0;
  else if (!(form & SAVED)) top = over_team(top, team, Highest());

  // To spare registers, the plain form goes on with its terms alone, and the log form its values.
  SummaryOf<Real> own = {top, 0, 0, 0};
#pragma unroll
  for (int k = 0; k < HELD; ++k) {
    const Real term = term_of(held[k], top);
    absorb(own, held[k], term, grads[k]);
    if (!(form & LOG)) held[k] = term;
  }
  Summary whole = {top, 0, 0, 0};
  if (!slices_in) {
    whole.total = over_team(double(own.total), team, Plus());
    if (form & LOG) whole.ties = over_team(own.ties, team, Plus());
    if (form & GRADIENT) whole.pull = over_team(double(own.pull), team, Plus());
  }
  // Each lane gets its own values. The compiler cannot know that, so it works out the offsets and
  // the terms again, and keeps none of them in registers.
  at = shuffled(at, threadIdx.x % WARP);
  if (ACROSS) step = shuffled(step, threadIdx.x % WARP);
  if (form == (LOG | GRADIENT)) top = shuffled(top, threadIdx.x % WARP);
  if (count == 0) return;
  if (parts_out) {
    if (member == 0) parts_out[summary] = whole;
    return;
  }

  const Factors factors = factors_of(slices_in ? slices_in[summary] : whole, zero_masked);
#pragma unroll
  for (int k = HELD - PACK; k >= 0; k -= PACK) {
    at -= step;
    if (k / PACK >= packs) continue;
    Pack result, gradient;
#pragma unroll
    for (int i = 0; i < PACK; ++i) {
      const Real value = held[k + i];
      encode(result.values[i], value_of(factors, value, value));
      if (!(form & GRADIENT)) continue;
      const Real term = form & LOG ? term_of(value, top) : value;
      encode(gradient.values[i], gradient_of(factors, value, term, grads[k + i]));
    }
    if (out) *reinterpret_cast<Pack*>(out + at) = result;
    if (form & GRADIENT) *reinterpret_cast<Pack*>(grad_x + at) = gradient;
  }
}

// A warp owns a slice, and joins the summaries of its parts in a fixed tree.
KERNEL join_parts(const Summary* parts_in, Summary* slices_out, i64 slices, i64 parts) {
  FOR_EACH(thread, slices * WARP) {
    const i64 slice = thread / WARP, lane = thread % WARP;
    Summary own = no_summary();
    for (i64 part = lane; part < parts; part += WARP)
      own = joined(own, parts_in[slice * parts + part]);
    for (int distance = 1; distance < WARP; distance *= 2) {
      Summary other = {__shfl_xor_sync(WHOLE_WARP, own.top, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.total, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.ties, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.pull, distance)};
      own = joined(own, other);
    }
    if (lane == 0) slices_out[slice] = own;
  }
}
