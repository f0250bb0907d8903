// Runs a grid: one block after another, and in a block one warp after another, each as far as it can get.
// A warp that runs ahead of the others in this way shows a missing barrier as a wrong result.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <vector>

#include "emulator.h"

namespace {

enum State { READY, AWAITS_WARP, AWAITS_BLOCK, DONE };

// Made with `makecontext` and switched with `_longjmp`, which needs no system call.
struct Fiber {
  jmp_buf place;
  bool has_started;
  State state;
  Thread thread;
};

constexpr size_t STACK_BYTES = 128 << 10;
Fiber fibers[1024], *current;
jmp_buf scheduler;
const std::function<void(const Thread&)>* work;

void pause(State state) {
  current->state = state;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;; pause(DONE)) (*work)(current->thread);
}

__attribute__((noinline)) void resume(Fiber& fiber) {
  current = &fiber;
  if (_setjmp(scheduler)) return;
  if (current->has_started) _longjmp(current->place, 1);
  current->has_started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

void require(bool holds, const char* fault) {
  if (!holds) fprintf(stderr, "emulator: %s\n", fault), abort();
}

// Until each lane is done or at the block's barrier. Says whether any is at the barrier.
bool run_warp(Fiber* lanes) {
  for (;;) {
    int counts[4] = {};
    for (int lane = 0; lane < 32; lane++) {
      if (lanes[lane].state != DONE) resume(lanes[lane]);
      counts[lanes[lane].state]++;
    }
    if (!counts[AWAITS_WARP]) return counts[AWAITS_BLOCK];
    require(counts[AWAITS_WARP] == 32, "only some lanes of a warp reach an operation of the whole warp");
  }
}

}  // namespace

void run_grid(Dim grid, Dim block, size_t shared_bytes, const std::function<void(const Thread&)>& body) {
  constexpr size_t MARGIN = 1024;
  alignas(16) static unsigned char shared[(256 << 10) + MARGIN];
  unsigned threads = block.x * block.y;
  require(threads % 32 == 0, "a block ends in mid-warp");
  work = &body;
  // The last block first: nothing may depend on their order.
  for (size_t index = size_t(grid.x) * grid.y * grid.z; index--;) {
    Dim place{unsigned(index % grid.x), unsigned(index / grid.x % grid.y), unsigned(index / grid.x / grid.y)};
    memset(shared, 0xff, shared_bytes + MARGIN);
    for (unsigned i = 0; i < threads; i++) {
      fibers[i].state = READY;
      fibers[i].thread = {{i % block.x, i / block.x, 0}, place, block, grid, shared,
                          [] { pause(AWAITS_WARP); },    [] { pause(AWAITS_BLOCK); }};
    }
    for (bool is_waiting = true; is_waiting;) {
      is_waiting = false;
      for (unsigned first = 0; first < threads; first += 32) is_waiting |= run_warp(fibers + first);
    }
    for (size_t i = 0; i < MARGIN; i++) require(shared[shared_bytes + i] == 0xff, "a write beyond shared memory");
  }
}
