// Runs CUDA source on the CPU, for tests only. It is included before a .cu file.
//
// Each thread of a block is a fiber. One warp runs as far as it can, up to a barrier, before the
// next one starts, and blocks take turns at going through their threads forwards and backwards. So
// a missing barrier gives a wrong result, and a barrier or shuffle that not all reach gives a fault.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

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
inline double normcdf(double x) { return erfcl(-x / sqrtl(2)) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline void atomicMax(unsigned long long* at, unsigned long long v) { if (v > *at) *at = v; }

namespace shim {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
enum Status { OK, BAD_LAUNCH, DIVERGED };
enum State { RUNNABLE, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber { jmp_buf point; State state; unsigned long long offered, taken; int partner; };
static Fiber fibers[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 15];
static jmp_buf scheduler;
// The fibers that wait for a new thread to run.
static unsigned ready;
static void (*body)();
static const long long* arguments;

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] inline void pass(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

inline void pause(State state) {
  fibers[threadIdx.x].state = state;
  pass(fibers[threadIdx.x].point, scheduler);
}

inline void start_fiber(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
  makecontext(&context, [] { while (true) pause(DONE), body(); }, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline unsigned count(unsigned first, unsigned threads, State state) {
  unsigned found = 0;
  for (unsigned t = first; t < first + threads; ++t) found += fibers[t].state == state;
  return found;
}

inline bool run_warp(unsigned first, bool backwards) {
  while (true) {
    for (unsigned lane = 0; lane < WARP; ++lane) {
      threadIdx.x = first + (backwards ? WARP - 1 - lane : lane);
      pass(scheduler, fibers[threadIdx.x].point);
    }
    if (count(first, WARP, AT_SHUFFLE) < WARP) return count(first, WARP, AT_SHUFFLE) == 0;
    for (unsigned t = first; t < first + WARP; ++t) fibers[t].taken = fibers[fibers[t].partner].offered;
  }
}

inline Status run_block(bool backwards) {
  const unsigned threads = blockDim.x;
  while (ready < threads) start_fiber(ready++);
  while (true) {
    for (unsigned first = 0; first < threads; first += WARP)
      if (!run_warp(backwards ? threads - WARP - first : first, backwards)) return DIVERGED;
    if (count(0, threads, DONE) == threads) return OK;
    if (count(0, threads, AT_BARRIER) < threads) return DIVERGED;
  }
}

template <class... Parameters, size_t... place>
void call(void (*kernel)(Parameters...), std::index_sequence<place...>) {
  static_assert(((sizeof(Parameters) == 8) && ...), "the launch code passes 8 bytes for each");
  kernel((Parameters)arguments[place]...);
}

template <class... Parameters> constexpr size_t arity(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

// Fibers are slow, so a kernel that never waits can do without.
template <auto kernel>
Status launch(int blocks, int threads, const long long* words, int given, int turn, bool waits) {
  if (given != arity(kernel) || blocks < 1 || threads % WARP || threads > MOST_THREADS) return BAD_LAUNCH;
  gridDim.x = blocks, blockDim.x = threads, arguments = words;
  body = [] { call(kernel, std::make_index_sequence<arity(kernel)>()); };
  for (int block = 0; block < blocks; ++block) {
    blockIdx.x = turn % 2 ? blocks - 1 - block : block;
    const bool backwards = (block + turn) % 2;
    if (waits) {
      if (Status status = run_block(backwards)) return ready = 0, status;
      continue;
    }
    for (int t = 0; t < threads; ++t) threadIdx.x = backwards ? threads - 1 - t : t, body();
  }
  return OK;
}

}  // namespace shim

inline void __syncthreads() { shim::pause(shim::AT_BARRIER); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  shim::Fiber& fiber = shim::fibers[threadIdx.x];
  memcpy(&fiber.offered, &value, sizeof value);
  fiber.partner = threadIdx.x / shim::WARP * shim::WARP + unsigned(lane) % shim::WARP;
  shim::pause(shim::AT_SHUFFLE);
  memcpy(&value, &fiber.taken, sizeof value);
  return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

#define EXPORT(kernel, waits)                                                                   \
  extern "C" int launch_##kernel(int blocks, int threads, const long long* words, int n, int turn) { \
    return shim::launch<kernel>(blocks, threads, words, n, turn, waits);                        \
  }
