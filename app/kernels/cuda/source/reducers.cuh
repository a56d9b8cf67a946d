// The six reductions. Each has a State, where State{} is that of no values, and:
//   of(value, row), merged(earlier, later), result(state)
//   memo(state, grad, split_ties): what a position keeps for its writers' gradients
//   gradient(memo, value, row)
#pragma once
#include "common.cuh"

typedef decltype(decode(VALUE{})) Real;
constexpr bool FLOATING = Real(0.5) != Real(0);

template <bool floating> struct Widest { typedef double Type; };
// Unsigned, so that sums and products wrap.
template <> struct Widest<false> { typedef u64 Type; };
typedef Widest<FLOATING>::Type Wide;

// The row of `base`, which comes before all of `src`.
constexpr i64 BASE_ROW = -1;

struct Assign {
  struct State { Real value; i64 row; bool any; };
  struct Memo { Real grad; i64 row; };
  static INLINE State of(Real value, i64 row) { return {value, row, true}; }
  static INLINE State merged(State a, State b) { return b.any ? b : a; }
  static INLINE Real result(State s) { return s.value; }
  static INLINE Memo memo(State s, Real grad, bool) { return {grad, s.row}; }
  static INLINE Real gradient(Memo m, Real, i64 row) { return row == m.row ? m.grad : 0; }
};

struct Sum {
  struct State { Wide total; };
  struct Memo { Real grad; };
  static INLINE State of(Real value, i64) { return {Wide(value)}; }
  static INLINE State merged(State a, State b) { return {a.total + b.total}; }
  static INLINE Wide result(State s) { return s.total; }
  static INLINE Memo memo(State, Real grad, bool) { return {grad}; }
  static INLINE Real gradient(Memo m, Real, i64) { return m.grad; }
};

struct Mean {
  struct State { double total; i64 count; };
  struct Memo { Real share; };
  static INLINE State of(Real value, i64) { return {double(value), 1}; }
  static INLINE State merged(State a, State b) { return {a.total + b.total, a.count + b.count}; }
  static INLINE double result(State s) { return s.total / s.count; }
  static INLINE Memo memo(State s, Real grad, bool) { return {Real(double(grad) / s.count)}; }
  static INLINE Real gradient(Memo m, Real, i64) { return m.share; }
};

template <bool greatest> struct Extreme {
  struct State { Real best; i64 ties; };
  struct Memo { Real best, share; };
  static INLINE bool ties_with(Real value, Real best) { return value == best || value != value; }
  static INLINE State of(Real value, i64) { return {value, 1}; }
  static INLINE State merged(State a, State b) {
    if (a.ties == 0 || b.ties == 0) return a.ties ? a : b;
    bool b_wins = b.best != b.best || (greatest ? b.best > a.best : b.best < a.best);
    Real best = b_wins ? b.best : a.best;
    return {best, ties_with(a.best, best) * a.ties + ties_with(b.best, best) * b.ties};
  }
  static INLINE Real result(State s) { return s.best; }
  static INLINE Memo memo(State s, Real grad, bool split_ties) {
    return {s.best, split_ties && s.ties > 1 ? Real(double(grad) / s.ties) : grad};
  }
  static INLINE Real gradient(Memo m, Real value, i64) {
    return ties_with(value, m.best) ? m.share : 0;
  }
};
typedef Extreme<true> Max;
typedef Extreme<false> Min;

// Zeros, infinities and NaNs are counted, and the rest is a mantissa with an exponent of its own.
// So one factor can be taken out again whatever it is, and nothing overflows or underflows.
struct Product {
  struct State { double mantissa = 1; i64 exponent = 0, zeros = 0, infinities = 0, nans = 0; };
  typedef State Memo;
  static INLINE State of(double value, i64) {
    double sign = copysign(1.0, value);
    if (value != value) return {1, 0, 0, 0, 1};
    if (value == 0) return {sign, 0, 1, 0, 0};
    if (value * sign == infinity()) return {sign, 0, 0, 1, 0};
    int exponent;
    double mantissa = frexp(value, &exponent);
    return {mantissa, exponent, 0, 0, 0};
  }
  static INLINE State merged(State a, State b) {
    int carry;
    double mantissa = frexp(a.mantissa * b.mantissa, &carry);
    return {mantissa, a.exponent + b.exponent + carry, a.zeros + b.zeros,
            a.infinities + b.infinities, a.nans + b.nans};
  }
  static INLINE double result(State s) {
    constexpr i64 OUT_OF_RANGE = 4096;
    if (s.nans || (s.zeros && s.infinities)) return not_a_number();
    if (s.zeros || s.infinities) return s.mantissa * (s.zeros ? 0.0f : infinity());
    return ldexp(s.mantissa, int(-lesser(-lesser(s.exponent, OUT_OF_RANGE), OUT_OF_RANGE)));
  }
  static INLINE Memo memo(State s, Real grad, bool) { return merged(s, of(grad, 0)); }
  static INLINE double gradient(Memo all, Real value, i64) {
    State own = of(value, 0);
    return result({all.mantissa / own.mantissa, all.exponent - own.exponent, all.zeros - own.zeros,
                   all.infinities - own.infinities, all.nans - own.nans});
  }
};

struct NoGradient {
  struct Memo {};
  template <class State> static INLINE Memo memo(State, Real, bool) { return {}; }
  static INLINE Real gradient(Memo, Real, i64) { return 0; }
};

struct IntegerProduct : NoGradient {
  struct State { u64 product = 1; };
  static INLINE State of(Real value, i64) { return {u64(value)}; }
  static INLINE State merged(State a, State b) { return {a.product * b.product}; }
  static INLINE u64 result(State s) { return s.product; }
};

// The two halves of each value are summed apart, which is exact for fewer than 2^32 of them.
// Signed values are raised by 2^63 first, so that an unsigned division rounds down.
struct IntegerMean : NoGradient {
  struct State { u64 high, low, count; };
  static constexpr u64 RAISE = Real(-1) < Real(1) ? 1ull << 63 : 0, LOW_BITS = 0xffffffff;
  static INLINE State of(Real value, i64) {
    u64 raised = u64(value) + RAISE;
    return {raised >> 32, raised & LOW_BITS, 1};
  }
  static INLINE State merged(State a, State b) {
    return {a.high + b.high, a.low + b.low, a.count + b.count};
  }
  static INLINE u64 result(State s) {
    u64 high = s.high + (s.low >> 32), rest = high % s.count << 32 | (s.low & LOW_BITS);
    return (high / s.count << 32) + rest / s.count - RAISE;
  }
};
