// Lets g++ build CUDA source, for tests only. It is included before a .cu file.
// Like NVRTC it has no standard headers, which would take longer to read than a kernel to compile.
#define memcpy __builtin_memcpy

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Dimension { unsigned x; };
extern Dimension threadIdx, blockIdx, blockDim, gridDim;

#define MATH(name, parameters, arguments)                                       \
  inline float name##f parameters(float) { return __builtin_##name##f arguments; } \
  inline float name parameters(float) { return __builtin_##name##f arguments; }    \
  inline double name parameters(double) { return __builtin_##name arguments; }
#define OF_ONE(T) (T a)
#define OF_TWO(T) (T a, T b)
#define OF_THREE(T) (T a, T b, T c)
#define WITH_INT(T) (T a, int b)
#define WITH_POINTER(T) (T a, int* b)
#define UNARY(name) MATH(name, OF_ONE, (a))
#define BINARY(name) MATH(name, OF_TWO, (a, b))
// In a namespace, or they would take the place of the C library's functions that they call.
inline namespace math {
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(lgamma)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc)
BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(atan2) BINARY(hypot)
MATH(fma, OF_THREE, (a, b, c)) MATH(ldexp, WITH_INT, (a, b)) MATH(frexp, WITH_POINTER, (a, b))
}

inline float __uint_as_float(unsigned bits) { float v; memcpy(&v, &bits, 4); return v; }
inline double __longlong_as_double(long long bits) { double v; memcpy(&v, &bits, 8); return v; }
inline long long __double_as_longlong(double v) { long long bits; memcpy(&bits, &v, 8); return bits; }
inline unsigned __float_as_uint(float v) { unsigned bits; memcpy(&bits, &v, 4); return bits; }
inline float half_to_float(unsigned short bits) { _Float16 v; memcpy(&v, &bits, 2); return v; }
inline unsigned short float_to_half(float value) {
  _Float16 half = value;
  unsigned short bits;
  memcpy(&bits, &half, 2);
  return bits;
}
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dadd_rn(double a, double b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double normcdf(double x) { return __builtin_erfcl(-x / __builtin_sqrtl(2)) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline void atomicMax(unsigned long long* at, unsigned long long v) { if (v > *at) *at = v; }

// threads.cpp has these.
void __syncthreads();
namespace shim {

extern const long long* arguments;
int launch(void (*kernel)(), int arity, bool waits, int blocks, int threads, const long long* words,
           int given, int turn);
unsigned long long shuffle(unsigned long long value, int lane);

template <int...> struct Places {};
template <int count> using FirstPlaces = Places<__integer_pack(count)...>;

template <class... Parameters, int... place>
void call(void (*kernel)(Parameters...), Places<place...>) {
  static_assert(((sizeof(Parameters) == 8) && ...), "the launch code passes 8 bytes for each");
  kernel((Parameters)arguments[place]...);
}

template <class... Parameters> constexpr int arity(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

}  // namespace shim

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long word = 0;
  memcpy(&word, &value, sizeof value);
  word = shim::shuffle(word, lane);
  memcpy(&value, &word, sizeof value);
  return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

#define EXPORT(kernel, waits)                                                                        \
  extern "C" int launch_##kernel(int blocks, int threads, const long long* words, int n, int turn) { \
    constexpr int arity = shim::arity(kernel);                                                       \
    const auto body = [] { shim::call(kernel, shim::FirstPlaces<arity>()); };                        \
    return shim::launch(body, arity, waits, blocks, threads, words, n, turn);                        \
  }
