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
  for (int share = 1; share < shares; ++share) value = combine(value, shared[first + share * step]);
  __syncthreads();  // All have read them.
  return value;
}

// With `parts_out` this only sums up each part. With `slices_in` it takes the sums from there.
KERNEL __launch_bounds__(LARGEST_TEAM)
normalise(const VALUE* x, const VALUE* grad_out, VALUE* out, VALUE* grad_x, i64 slices,
          i64 length, i64 inner, i64 team_size, i64 form, Summary* parts_out,
          const Summary* slices_in) {
  const int team = team_size, slots = blockDim.x / team;
  const int member = ACROSS ? threadIdx.x / slots : threadIdx.x % team;
  const int slot = ACROSS ? threadIdx.x % slots : threadIdx.x / team;
  const i64 parts = pieces(length, team * HELD), units = slices * parts;
  const i64 stride = ACROSS ? inner : 1;

  for (i64 first = i64(blockIdx.x) * slots; first < units; first += i64(gridDim.x) * slots) {
    const i64 unit = first + slot, part = parts == 1 ? 0 : unit / slices;
    const i64 slice = unit - part * slices, skipped = part * team * HELD;
    const i64 begin = ACROSS ? slice / inner * length * inner + slice % inner : slice * length;
    const i64 start = begin + skipped * stride;
    const int count = unit < units ? lesser(length - skipped, team * HELD) : 0;

    // All loads go out before the first is used.
    Pack read[HELD / PACK], grads[HELD / PACK];
#pragma unroll
    for (int k = 0; k < HELD / PACK; ++k) {
      const int place = (k * team + member) * PACK;
      if (place >= count) continue;
      read[k] = *reinterpret_cast<const Pack*>(x + start + place * stride);
      if (WITH_GRADIENT)
        grads[k] = *reinterpret_cast<const Pack*>(grad_out + start + place * stride);
    }
    const auto holds = [&](int k) { return (k / PACK * team + member) * PACK < count; };
    const auto grad = [&](int k) {
      return WITH_GRADIENT ? decode(grads[k / PACK].values[k % PACK]) : 0;
    };

    Real held[HELD], top = no_summary(form).top;
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
      if (!holds(k)) continue;
      held[k] = decode(read[k / PACK].values[k % PACK]);
      // This passes over NaN, which spoils the slice through its term anyway.
      if (!(form & SAVED) && held[k] > top) top = held[k];
    }
    if (slices_in) top = count ? slices_in[slice].top : 0;
    else if (!(form & SAVED)) top = over_team(top, team, Highest());

    // To spare registers, the plain form goes on with its terms alone, and the log form its values.
    SummaryOf<Real> own = {top, 0, 0, 0};
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
      if (!holds(k)) continue;
      const Real term = term_of(form, held[k], top);
      absorb(form, own, held[k], term, grad(k));
      if (!(form & LOG)) held[k] = term;
    }
    Summary whole = {top, 0, 0, 0};
    if (!slices_in) {
      whole.total = over_team(double(own.total), team, Plus());
      if (form & LOG) whole.ties = over_team(own.ties, team, Plus());
      if (WITH_GRADIENT) whole.pull = over_team(double(own.pull), team, Plus());
    }
    if (count == 0) continue;
    if (parts_out) {
      if (member == 0) parts_out[slice * parts + part] = whole;
      continue;
    }

    const Factors factors = factors_of(form, slices_in ? slices_in[slice] : whole);
#pragma unroll
    for (int k = 0; k < HELD; k += PACK) {
      const int place = k * team + member * PACK;
      if (place >= count) continue;
      Pack result, gradient;
#pragma unroll
      for (int i = 0; i < PACK; ++i) {
        const Real value = held[k + i];
        encode(result.values[i], value_of(form, factors, value, value));
        if (!WITH_GRADIENT) continue;
        const Real term = form & LOG ? term_of(form, value, top) : value;
        encode(gradient.values[i], gradient_of(form, factors, value, term, grad(k + i)));
      }
      if (out) *reinterpret_cast<Pack*>(out + start + place * stride) = result;
      if (WITH_GRADIENT) *reinterpret_cast<Pack*>(grad_x + start + place * stride) = gradient;
    }
  }
}

// A warp owns a slice, and joins the summaries of its parts in a fixed tree.
KERNEL join_parts(const Summary* parts_in, Summary* slices_out, i64 slices, i64 parts, i64 form) {
  FOR_EACH(thread, slices * WARP) {
    const i64 slice = thread / WARP, lane = thread % WARP;
    Summary own = no_summary(form);
    for (i64 part = lane; part < parts; part += WARP)
      own = joined(form, own, parts_in[slice * parts + part]);
    for (int distance = 1; distance < WARP; distance *= 2) {
      Summary other = {__shfl_xor_sync(WHOLE_WARP, own.top, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.total, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.ties, distance),
                       __shfl_xor_sync(WHOLE_WARP, own.pull, distance)};
      own = joined(form, own, other);
    }
    if (lane == 0) slices_out[slice] = own;
  }
}
