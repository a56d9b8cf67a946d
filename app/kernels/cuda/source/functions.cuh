// What generated kernels are made of: the helpers that functions.py names, and packed accesses.
#pragma once
#include "common.cuh"

template <class T> constexpr bool FLOATING = decltype(decode(T{}))(0.5) == 0.5;
template <class T> constexpr bool INTEGER = !FLOATING<T>;
template <> constexpr bool INTEGER<bool> = false;

// C++ leaves undefined what becomes of a float that an integer cannot hold.
template <class To, class From> INLINE void cast(To& stored, From value) {
  if constexpr (INTEGER<To> && FLOATING<From>) {
    constexpr bool is_signed = To(-1) < To(1);
    constexpr To most = ~0ull >> (64 - 8 * sizeof(To) + is_signed), least = ~most;
    stored = value != value ? 0 : value >= From(most) ? most : value <= From(least) ? least : To(value);
  } else {
    encode(stored, value);
  }
}

template <class To, class From> INLINE To converted(From value) {
  To stored;
  cast(stored, decode(value));
  return stored;
}

// Integers are computed unsigned, so that they wrap.
template <class T> INLINE T plus(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> INLINE T minus(T a, T b) { return T(u64(a) - u64(b)); }
template <class T> INLINE T times(T a, T b) { return T(u64(a) * u64(b)); }
template <class T> INLINE T negated(T x) { return T(0 - u64(x)); }
template <class T> INLINE T magnitude(T x) { return x > 0 ? x : negated(x); }
template <class T> INLINE T power(T base, T exponent) {
  T result = 1;
  for (; exponent > 0; exponent >>= 1, base = times(base, base))
    if (exponent & 1) result = times(result, base);
  return result;
}

// These intrinsics are never contracted into a fused multiply-add, so a value has the same bits
// in whichever kernel it is computed.
INLINE float plus(float a, float b) { return __fadd_rn(a, b); }
INLINE double plus(double a, double b) { return __dadd_rn(a, b); }
INLINE float minus(float a, float b) { return __fadd_rn(a, -b); }
INLINE double minus(double a, double b) { return __dadd_rn(a, -b); }
INLINE float times(float a, float b) { return __fmul_rn(a, b); }
INLINE double times(double a, double b) { return __dmul_rn(a, b); }
INLINE float times_plus(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double times_plus(double a, double b, double c) { return fma(a, b, c); }
INLINE float negated(float x) { return -x; }
INLINE double negated(double x) { return -x; }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE double magnitude(double x) { return fabs(x); }
INLINE float power(float base, float exponent) { return powf(base, exponent); }
INLINE double power(double base, double exponent) { return pow(base, exponent); }

template <class T> INLINE T absorbing_product(T a, T b) {
  const T product = times(a, b);
  return product != product && a == a && b == b ? 0 : product;
}

template <class T> INLINE T sigmoid(T x) {
  const T decay = exp(-magnitude(x));
  return (x < 0 ? decay : 1) / (1 + decay);
}

template <class T> INLINE T sigmoid_slope(T x) {
  const T decay = exp(-magnitude(x));
  return decay / ((1 + decay) * (1 + decay));
}

// exp(-rate x^2), with what the rounding of the square has lost.
template <class T> INLINE T gaussian(T x, T rate) {
  const T square = times(x, x), decay = exp(-rate * square);
  return decay == 0 ? 0 : decay * (1 - rate * fma(x, x, -square));
}

INLINE float normal_cdf(float x) { return normcdff(x); }
INLINE double normal_cdf(double x) { return normcdf(x); }

// What a division that rounds toward 0 leaves.
template <class T> INLINE T cut_remainder(T a, T b) {
  if constexpr (FLOATING<T>) return fmod(a, b);
  else return b == 0 || (T(-1) < T(1) && b == T(-1)) ? 0 : a % b;
}
template <class T> INLINE bool opposite(T a, T b) { return a != 0 && (a > 0) != (b > 0); }

template <class T> INLINE T floor_remainder(T a, T b) {
  const T rest = cut_remainder(a, b), result = opposite(rest, b) ? plus(rest, b) : rest;
  if constexpr (FLOATING<T>) return copysign(result, b);
  else return result;
}

template <class T> INLINE T floor_divide(T a, T b) {
  const T rest = cut_remainder(a, b);
  if constexpr (FLOATING<T>) return b == 0 ? a / b : rint((a - rest) / b - opposite(rest, b));
  else return b == 0 ? 0 : T(-1) < T(1) && b == T(-1) ? negated(a) : T(a / b - opposite(rest, b));
}

// SplitMix64's value at this position, cut to 53 bits.
INLINE u64 draw(u64 key, u64 position) {
  u64 bits = key + position * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
  return (bits ^ bits >> 31) >> 11;
}

template <class T> INLINE T from_word(i64 word) {
  T value;
  memcpy(&value, &word, sizeof value);
  return value;
}

// Gives the remainder, and leaves the quotient. A 64-bit division is several times as slow.
INLINE i64 divided(i64& rest, i64 size) {
  const i64 quotient = (rest | size) >> 32 ? rest / size : uint32(rest) / uint32(size);
  const i64 remainder = rest - quotient * size;
  rest = quotient;
  return remainder;
}

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Packed {
  T items[N];
};
template <int N, bool aligned = true, class T> INLINE Packed<T, N> load_pack(const T* from) {
  if (aligned) return *reinterpret_cast<const Packed<T, N>*>(from);
  Packed<T, N> pack;
#pragma unroll
  for (int k = 0; k < N; ++k) pack.items[k] = from[k];
  return pack;
}
template <bool aligned = true, class T, int N>
INLINE void store_pack(T* to, const Packed<T, N>& pack) {
  if (aligned) {
    *reinterpret_cast<Packed<T, N>*>(to) = pack;
    return;
  }
#pragma unroll
  for (int k = 0; k < N; ++k) to[k] = pack.items[k];
}
