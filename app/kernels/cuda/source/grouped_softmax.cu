// Softmax over groups of rows: one fold sums up each group, and one pass writes the results.
#include "fold.cuh"
#include "softmax.cuh"

struct Summing {
  const VALUE *x, *grad_out;
  Factors* factors;
  bool zero_masked;

  INLINE Summary empty() const { return no_summary(); }
  INLINE Summary merged(Summary a, Summary b) const { return joined(a, b); }
  INLINE void add(Summary& state, i64 at, i64) const {
    Real value = decode(x[at]), grad = form & GRADIENT ? decode(grad_out[at]) : 0;
    if (!(form & SAVED) && value > state.top) state = rebased(state, value);
    absorb(state, value, term_of(value, state.top), grad);
  }
  INLINE void finish(Summary state, i64 at) const { factors[at] = factors_of(state, zero_masked); }
};

KERNEL fold_rows(const i64* keys, const i64* order, const Summary* states, i64 count, i64 run,
                 i64 planes, i64 size, i64 width, i64* next_keys, Summary* next_states,
                 const VALUE* x, const VALUE* grad_out, Factors* factors, i64 zero_masked) {
  Summing reducer = {x, grad_out, factors, zero_masked != 0};
  fold(reducer, keys, order, states, count, run, planes, size, width, next_keys, next_states);
}

// A thread owns elements, which it takes in sorted order.
KERNEL write_results(const i64* keys, const i64* order, const Factors* factors, i64 count,
                     i64 width, const VALUE* x, const VALUE* grad_out, VALUE* out, VALUE* grad_x) {
  FOR_EACH(element, count * width) {
    const i64 place = width == 1 ? element : element / width, column = element - place * width;
    const i64 at = row_at(order, place) * width + column;
    const Factors own = factors[keys[place] * width + column];
    const Real value = decode(x[at]), term = term_of(value, own.top);
    if (out) encode(out[at], value_of(own, value, term));
    if (grad_x) encode(grad_x[at], gradient_of(own, value, term, decode(grad_out[at])));
  }
}
