// Scatter of rows with the reduction REDUCTION. Positions that nothing reaches are not written.
#include "fold.cuh"
#include "reducers.cuh"

typedef REDUCTION Rule;
typedef Rule::State State;
typedef Rule::Memo Memo;
static_assert(sizeof(Memo) <= MEMO_BYTES, "the launch code allocates too little");

struct Scattering {
  const VALUE *src, *own, *grad_out;
  VALUE *out, *grad_base;
  Memo* memos;
  bool split_ties;

  INLINE State empty() const { return State{}; }
  INLINE State merged(State a, State b) const { return Rule::merged(a, b); }
  INLINE void add(State& state, i64 at, i64 row) const {
    state = Rule::merged(state, Rule::of(src ? decode(src[at]) : 0, row));
  }
  INLINE void finish(State state, i64 at) const {
    if (own) state = Rule::merged(Rule::of(decode(own[at]), BASE_ROW), state);
    if (out) encode(out[at], Rule::result(state));
    if (!grad_out) return;
    Memo memo = Rule::memo(state, decode(grad_out[at]), split_ties);
    if (memos) memos[at] = memo;
    if (grad_base) encode(grad_base[at], own ? Rule::gradient(memo, decode(own[at]), BASE_ROW) : 0);
  }
};

// `own` is the base where it takes part in the reduction, and else null. `src` is null where
// only gradients are wanted, and they do not depend on it.
KERNEL fold_rows(const i64* keys, const i64* order, const State* states, i64 count, i64 run,
                 i64 planes, i64 size, i64 width, i64* next_keys, State* next_states,
                 const VALUE* src, const VALUE* own, const VALUE* grad_out, VALUE* out,
                 VALUE* grad_base, Memo* memos, i64 split_ties) {
  Scattering reducer = {src, own, grad_out, out, grad_base, memos, split_ties != 0};
  fold(reducer, keys, order, states, count, run, planes, size, width, next_keys, next_states);
}

// A thread owns elements of `grad_src`.
KERNEL hand_back(const i64* targets, const Memo* memos, const VALUE* src, VALUE* grad_src,
                 i64 count, i64 planes, i64 size, i64 width) {
  FOR_EACH(at, planes * count * width) {
    i64 line = at / width, plane = line < count ? 0 : line / count, row = line - plane * count;
    Memo memo = memos[(plane * size + targets[row]) * width + at - line * width];
    encode(grad_src[at], Rule::gradient(memo, src ? decode(src[at]) : 0, row));
  }
}
