// Element-wise formulas with broadcasting. A thread owns elements of the result.
#include "common.cuh"

typedef decltype(decode(VALUE{})) Real;

// As `Function` in formulas.py, which describes them.
enum Function {
  ADD, MULTIPLY, RELU, WHERE, DIVIDE, DIVISOR_GRADIENT, SCALE, DROPOUT, RELU_GRADIENT, LEAKY_RELU,
  LEAKY_RELU_GRADIENT, LOG, SQRT, SQRT_GRADIENT, EXP, ELU, ELU_GRADIENT, TANH, TANH_GRADIENT,
  SIGMOID, SIGMOID_GRADIENT
};

struct Formula { i64 function; double factor; i64 key, whole_number; };

#if ON_FLOATS
// SplitMix64's value at this position, cut to 53 bits.
INLINE i64 draw(u64 key, u64 position) {
  u64 bits = key + position * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return (bits ^ bits >> 31) >> 11;
}

// The sigmoid's derivative, in a form where nothing cancels.
INLINE Real bell(Real a) {
  Real decay = exp(-fabs(a));
  return decay / ((1 + decay) * (1 + decay));
}

INLINE Real apply(const Formula& formula, i64 position, Real a, Real b, Real c) {
  const Real factor = formula.factor;
  switch (formula.function) {
    case ADD: return formula.factor == 1 ? a + b : Real(a + formula.factor * b);
    case MULTIPLY: return a * b;
    case RELU: return a <= 0 ? 0 : a;
    case DIVIDE: return a / b;
    case DIVISOR_GRADIENT: return -b * (a / c / c);
    case SCALE: return formula.factor * a;
    case DROPOUT: return draw(formula.key, position) < formula.whole_number ? 0 : a * factor;
    case RELU_GRADIENT: return a <= 0 ? 0 : b;
    case LEAKY_RELU: return a > 0 ? a : a * factor;
    case LEAKY_RELU_GRADIENT: return a > 0 ? b : b * factor;
    case LOG: return log(a);
    case SQRT: return sqrt(a);
    case SQRT_GRADIENT: return b / (a + a);
    case EXP: return exp(a);
    case ELU: return a > 0 ? a : expm1(a);
    case ELU_GRADIENT: return a > 0 ? b : b * exp(a);
    case TANH: return tanh(a);
    case TANH_GRADIENT: return b * (4 * bell(a + a));
    case SIGMOID: {
      Real decay = exp(-fabs(a));
      return (a < 0 ? decay : 1) / (1 + decay);
    }
    default: return b * bell(a);
  }
}
#else
// Unsigned, so that sums and products wrap.
INLINE u64 apply(const Formula& formula, i64, Real a, Real b, Real) {
  if (formula.function == ADD) return u64(a) + u64(formula.whole_number) * u64(b);
  if (formula.function == MULTIPLY) return u64(a) * u64(b);
  return a > 0 ? a : 0;
}
#endif

// Where an element's operands lie, found axis by axis from the fastest.
struct Offsets {
  i64 rest, a, b, c;
  INLINE void take(i64 size, i64 step_a, i64 step_b, i64 step_c) {
    i64 further = rest < size ? 0 : rest / size, coordinate = rest - further * size;
    a += coordinate * step_a, b += coordinate * step_b, c += coordinate * step_c;
    rest = further;
  }
};

// Three axes come as arguments, which spares sending a table. `more` has the others.
KERNEL evaluate(i64 function, i64 factor_bits, i64 key, i64 whole_number, VALUE* out,
                const VALUE* a, const VALUE* b, const VALUE* c, const uint8* condition, i64 count,
                i64 size0, i64 a0, i64 b0, i64 c0, i64 size1, i64 a1, i64 b1, i64 c1,
                i64 size2, i64 a2, i64 b2, i64 c2, const i64* more) {
  const Formula formula = {function, __longlong_as_double(factor_bits), key, whole_number};
  FOR_EACH(element, count) {
    Offsets at = {element, 0, 0, 0};
    at.take(size0, a0, b0, c0);
    at.take(size1, a1, b1, c1);
    at.take(size2, a2, b2, c2);
    for (const i64* axis = more; at.rest; axis += 4) at.take(axis[0], axis[1], axis[2], axis[3]);
    if (function == WHERE) {
      out[element] = condition[at.c] ? a[at.a] : b[at.b];
    } else {
      Real second = b ? decode(b[at.b]) : 0, third = c ? decode(c[at.c]) : 0;
      encode(out[element], apply(formula, element, decode(a[at.a]), second, third));
    }
  }
}
