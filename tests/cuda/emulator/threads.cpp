// Runs the threads of an emulated kernel. It is built once, and every kernel's library uses it.
//
// Each thread of a block is a fiber. One warp runs as far as it can, up to a barrier, before the
// next one starts, and blocks take turns at going through their threads forwards and backwards. So
// a missing barrier gives a wrong result, and a barrier or shuffle that not all reach gives a fault.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <setjmp.h>
#include <ucontext.h>

#include "shim.h"

Dimension threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

const long long* arguments;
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

// Fibers are slow, so a kernel that never waits can do without.
int launch(void (*kernel)(), int arity, bool waits, int blocks, int threads, const long long* words,
           int given, int turn) {
  if (given != arity || blocks < 1 || threads % WARP || threads > MOST_THREADS) return BAD_LAUNCH;
  gridDim.x = blocks, blockDim.x = threads, arguments = words, body = kernel;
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

unsigned long long shuffle(unsigned long long value, int lane) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.offered = value;
  fiber.partner = threadIdx.x / WARP * WARP + unsigned(lane) % WARP;
  pause(AT_SHUFFLE);
  return fiber.taken;
}

}  // namespace shim

void __syncthreads() { shim::pause(shim::AT_BARRIER); }
