// How a pass's rows follow each other: as a token tree, or as spans that extend cached sequences.
// The records are those of cohort-ops.
#pragma once
#include "common.cuh"

struct Branch {
  int start, end, parent, fork;
};

struct Tree {
  const Branch* branches;
  const int *ends, *positions;
  int branch_count, rows;

  INLINE int end_of(int row) const { return row < rows ? ends[row] : 0; }
  INLINE int position_of(int row) const { return positions[min(row, rows - 1)]; }
  INLINE int branch_of(int row) const { return covering(branches, branch_count, row); }

  // A root's is -1.
  INLINE int parent_of(int row) const {
    return row == 0 || row < ends[row - 1] ? row - 1 : branches[branch_of(row)].fork - 1;
  }
};

struct Span {
  int start, end, position, table;
};

// It is `count` for a row that only pads the pass.
INLINE int span_of(const Span* spans, int count, int row) {
  // While decoding, row i is span i.
  int guess = min(row, count - 1);
  return spans[guess].start <= row && row < spans[guess].end ? guess : covering(spans, count, row);
}

struct StateSlots {
  int from, to;
};

struct StateCache {
  Floats states;
  const Span* spans;
  const StateSlots* slots;
  int span_count;
};
