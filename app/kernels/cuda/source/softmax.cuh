// The arithmetic of softmax and its gradient, shared by the dense and the grouped kernels.
#pragma once
#include "common.cuh"

typedef decltype(decode(VALUE{})) Real;

// The bits of `form`, as in app/kernels/interface.py.
constexpr i64 LOG = 1, SAVED = 2, GRADIENT = 8;
// A module has one form, so that no register holds what another would need. Only `zero_masked`,
// which matters once for each slice, comes as an argument.
constexpr i64 form = FORM;

// A slice, or a part of one: its maximum; `total` and `ties`, which add up to the sum of
// exp(x - top); and `pull`, the sum over `grad_out` that the gradient needs. The log form counts
// the terms that are exactly 1 in `ties`, so that log1p sees the small ones whole.
template <class Number> struct SummaryOf { Number top, total, ties, pull; };
typedef SummaryOf<double> Summary;

INLINE float exponential(float value) { return expf(value); }
INLINE double exponential(double value) { return exp(value); }
INLINE float exponential_less_one(float value) { return expm1f(value); }
INLINE double exponential_less_one(double value) { return expm1(value); }
INLINE float log_of_one_plus(float value) { return log1pf(value); }
INLINE double log_of_one_plus(double value) { return log1p(value); }

// What to subtract. A slice that is masked wholly then has terms of 0, not NaN.
INLINE Real origin(Real top) { return top == -infinity() ? 0 : top; }

// The unnormalised probability. The rounding error of the subtraction is put back, as it alone
// would cost a float32 result 1e-6 at a distance of 20.
INLINE Real term_of(Real value, Real top) {
  if (form & SAVED) return form & LOG ? exponential(value) : value;
  Real minus = -origin(top), difference = value + minus;
  Real larger = value < minus ? value : minus, smaller = value < minus ? minus : value;
  Real term = exponential(difference);
  return term == 0 ? 0 : term + term * (smaller - (difference - larger));
}

template <class Number>
INLINE void absorb(SummaryOf<Number>& sums, Real value, Real term, Real grad) {
  if (!(form & LOG)) {
    sums.total += term;
    if (term != 0) sums.pull += term * grad;
    return;
  }
  sums.pull += grad;
  // From a saved result, `total` only tells whether anything is not masked.
  if (form & SAVED) sums.total += value != -infinity();
  else if (value - origin(sums.top) == 0) sums.ties += 1;
  else sums.total += term;
}

// exp(low - high) with no float64 exponential, which most GPUs take 64 times as long for. Near 1
// the error shrinks with the distance, so that it does not add up as a maximum creeps upward.
INLINE double weight_of(Real low, Real high) {
  return low - high > -0.5f ? 1 + double(exponential_less_one(low - high)) : term_of(low, high);
}

// The same sums, measured from a top that is no lower.
INLINE Summary rebased(Summary s, double top) {
  if (s.top == top) return s;
  double weight = weight_of(s.top, top);
  double pull = form & LOG ? s.pull : weight == 0 ? 0 : s.pull * weight;
  return {top, (s.total + s.ties) * weight, 0, pull};
}

INLINE Summary no_summary() { return {form & SAVED ? 0 : -infinity(), 0, 0, 0}; }

INLINE Summary joined(Summary a, Summary b) {
  double top = b.top > a.top ? b.top : a.top;
  a = rebased(a, top);
  b = rebased(b, top);
  return {top, a.total + b.total, a.ties + b.ties, a.pull + b.pull};
}

// A scale of 0 marks a slice that is masked wholly under masked=zero.
struct Factors { Real top, scale, log_sum, pull; };

INLINE Factors factors_of(Summary s, bool zero_masked) {
  Real top = s.top, whole = s.total + s.ties, pull = s.pull;
  if (form & SAVED) return {top, Real(!(form & LOG && zero_masked && whole == 0)), 0, pull};
  if (whole == 0) {
    Real blank = zero_masked ? 0 : not_a_number();
    return {top, blank, blank, 0};
  }
  if (form & LOG) return {top, 1 / whole, log_of_one_plus(Real(s.total + (s.ties - 1))), pull};
  return {top, 1 / whole, 0, pull / whole};
}

INLINE Real value_of(Factors f, Real value, Real term) {
  return form & LOG ? (value - origin(f.top)) - f.log_sum : term * f.scale;
}

// A probability of 0 wins even over an infinite or NaN gradient.
INLINE Real gradient_of(Factors f, Real value, Real term, Real grad) {
  Real probability = term * f.scale;
  if (!(form & LOG)) return probability == 0 ? 0 : probability * (grad - f.pull);
  // Near a probability of 1 the plain form cancels, but the logarithm still has all its digits.
  if (probability > 0.5f && f.pull - f.pull == 0)
    return (grad - f.pull) - f.pull * exponential_less_one(value_of(f, value, term));
  return f.scale == 0 ? 0 : probability == 0 ? grad : grad - probability * f.pull;
}
