// Takes a recurrent state through a token tree in one launch, with a block for each strip, head and branch.
// At a fork, blocks hand each other the state through global memory and a flag. A block draws its job by ticket, and
// waits only for jobs with earlier tickets. Those have begun, so no wait lasts for ever, however few blocks fit the GPU.
#pragma once
#include "lines.cuh"
#include "sequences.cuh"

// A branch's neighbours, or -1. In depth-first order, a later sibling forks at the same row or at an earlier one.
struct Kin {
  int first_child, last_child, previous_sibling, next_sibling;
};

static_assert(sizeof(Kin) == KIN_BYTES, "the launch code counts on this");

struct Walk {
  Tree tree;
  // The branches by the position of their first row, which puts parents first and lets separate trees start together.
  int* order;
  Kin* kin;
  // The count of tickets, and then a flag for each job. They are zeros at a launch.
  int* signals;
  // `[branch, head in the turn, state_floats]`: what passes between a branch and its parent.
  float* states;
  int state_floats;
  // A turn has the value heads `first_head + i * head_step`.
  int first_head, head_step;

  INLINE int head(int in_turn) const { return first_head + in_turn * head_step; }
};

// A thread for each branch.
KERNEL(plan_walk, THREADS, Walk walk) {
  await_inputs();
  Tree tree = walk.tree;
  int own = blockIdx.x * blockDim.x + threadIdx.x;
  if (own >= tree.branch_count) return;
  Branch branch = tree.branches[own];
  int position = tree.positions[branch.start], rank = 0;
  Kin kin = {-1, -1, -1, -1};
  for (int i = 0; i < tree.branch_count; i++) {
    Branch other = tree.branches[i];
    int other_position = tree.positions[other.start];
    rank += other_position < position || (other_position == position && i < own);
    if (other.fork == 0) continue;
    if (other.parent == own) {
      if (kin.first_child < 0) kin.first_child = i;
      kin.last_child = i;
    } else if (other.parent == branch.parent) {
      if (i < own) kin.previous_sibling = i;
      if (i > own && kin.next_sibling < 0) kin.next_sibling = i;
    }
  }
  walk.order[rank] = own;
  walk.kin[own] = kin;
}

// One block's work, in a grid of `[strips, heads in the turn, branches]`.
template <bool BACKWARDS> struct Job {
  const Walk& walk;
  int strip, in_turn, head, branch;

  INLINE Job(const Walk& walk) : walk(walk) {
    __shared__ int ticket;
    if (threadIdx.x == 0) ticket = take_ticket(walk.signals);
    __syncthreads();
    int rank = ticket / gridDim.x / gridDim.y;
    strip = ticket % gridDim.x;
    in_turn = ticket / gridDim.x % gridDim.y;
    head = walk.head(in_turn);
    branch = walk.order[BACKWARDS ? gridDim.z - 1 - rank : rank];
  }

  INLINE Stored state_of(int child) const { return {walk.states + (child * gridDim.y + in_turn) * walk.state_floats}; }
  INLINE int* flag_of(int child) const { return walk.signals + 1 + (child * gridDim.y + in_turn) * gridDim.x + strip; }

  INLINE void send(Lines& lines, int child) const {
    lines.save(state_of(child));
    __syncthreads();
    if (threadIdx.x == 0) raise_flag(flag_of(child));
  }

  INLINE Stored receive(int child) const {
    if (threadIdx.x == 0) await_flag(flag_of(child));
    __syncthreads();
    return state_of(child);
  }

  // Scans the branch from fork to fork. Going down, it starts from its parent's state and leaves one for each child.
  // Going back, it adds its children's states in a fixed order, and leaves its own for its parent.
  // Between each row that is a multiple of `interval` and that row's parent, it calls `pause(row)`.
  template <class Prepare, class Step, class Pause>
  INLINE void run(Lines& lines, Prepare prepare, Step step, int interval, Pause pause) const {
    Branch own = walk.tree.branches[branch];
    if (!BACKWARDS && own.fork) lines.start_from(receive(branch));
    int row = BACKWARDS ? own.end : own.start;
    for (int child = BACKWARDS ? walk.kin[branch].first_child : walk.kin[branch].last_child;;) {
      int stop = child >= 0 ? walk.tree.branches[child].fork : BACKWARDS ? own.start : own.end;
      while (row != stop) {
        if (!BACKWARDS && row % interval == 0) pause(row);
        int next = BACKWARDS ? max(stop, (row - 1) / interval * interval) : min(stop, (row / interval + 1) * interval);
        scan<BACKWARDS>(lines, min(row, next), max(row, next), prepare, step);
        row = next;
        if (BACKWARDS && row % interval == 0) pause(row);
      }
      if (child < 0) break;
      if (BACKWARDS) lines.absorb(receive(child));
      else send(lines, child);
      child = BACKWARDS ? walk.kin[child].next_sibling : walk.kin[child].previous_sibling;
    }
    if (BACKWARDS && own.fork) send(lines, branch);
  }

  template <class Prepare, class Step> INLINE void run(Lines& lines, Prepare prepare, Step step) const {
    run(lines, prepare, step, walk.tree.rows, [](int) {});
  }
};
