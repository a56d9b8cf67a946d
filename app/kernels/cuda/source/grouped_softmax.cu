// Softmax over groups of rows: one fold sums up each group, and one pass writes the results.
#include "fold.cuh"
#include "softmax.cuh"

struct Summing {
  const VALUE *x, *grad_out;
  Factors* factors;
  i64 form;

  INLINE Summary empty() const { return no_summary(form); }
  INLINE Summary merged(Summary a, Summary b) const { return joined(form, a, b); }
  INLINE void add(Summary& state, i64 at, i64) const {
    Real value = decode(x[at]), grad = form & GRADIENT ? decode(grad_out[at]) : 0;
    if (!(form & SAVED) && value > state.top) state = rebased(form, state, value);
    absorb(form, state, value, term_of(form, value, state.top), grad);
  }
  INLINE void finish(Summary state, i64 at) const { factors[at] = factors_of(form, state); }
};

KERNEL fold_rows(const i64* keys, const i64* order, const Summary* states, i64 count, i64 planes,
                 i64 size, i64 width, i64* next_keys, Summary* next_states,
                 const VALUE* x, const VALUE* grad_out, Factors* factors, i64 form) {
  Summing reducer = {x, grad_out, factors, form};
  fold(reducer, keys, order, states, count, planes, size, width, next_keys, next_states);
}

// A thread owns elements, which it takes in sorted order.
KERNEL write_results(const i64* keys, const i64* order, const Factors* factors, i64 count,
                     i64 width, const VALUE* x, const VALUE* grad_out, VALUE* out, VALUE* grad_x,
                     i64 form) {
  FOR_EACH(element, count * width) {
    const i64 place = width == 1 ? element : element / width, column = element - place * width;
    const i64 at = row_at(order, place) * width + column;
    const Factors own = factors[keys[place] * width + column];
    const Real value = decode(x[at]), term = term_of(form, value, own.top);
    if (out) encode(out[at], value_of(form, own, value, term));
    if (grad_x) encode(grad_x[at], gradient_of(form, own, value, term, decode(grad_out[at])));
  }
}
