// Python's ways into the kernels: one call, or a recorded run of calls in one parallel region.
#include <algorithm>
#include <atomic>

#include "kernels.h"

SPECSTEP_EXPORT void linear(const LinearCall* call, int64_t threads) {
  const KernelTimer timer;
  Team::run(threads, [&](const Team& team) { run_linear(*call, team); });
}

SPECSTEP_EXPORT Fault attention(const AttentionCall* call, int64_t threads) {
  const KernelTimer timer;
  if (const Fault fault = check_attention(*call)) return fault;
  Team::run(threads, [&](const Team& team) { run_attention(*call, team); });
  return kNone;
}

SPECSTEP_EXPORT void experts(const ExpertsCall* call, int64_t threads) {
  const KernelTimer timer;
  Team::run(threads, [&](const Team& team) { run_experts(*call, team); });
}

namespace {

// A step with the tensors of one replay.
struct Bound {
  const ReplayCall& call;
  const Step& step;
  float *x = at(step.input), *residual = at(step.residual), *out = at(step.output);
  int64_t rows = step.is_selected ? call.num_wanted : call.batch.rows;

  float* at(int64_t place) const {
    if (place >= 0) return call.scratch + place * call.scratch_rows;
    return place == kInput ? call.x : place == kOutput ? call.out : nullptr;
  }
  AttentionCall attention() const { return {*step.spec, *step.pages, call.batch, x, out}; }

  // Returns false from a gather for which a rank is late.
  bool run(const Team& team) const {
    if (step.kind == kLinear) {
      run_linear({step.matrix, step.norm, x, residual, out, rows}, team);
    } else if (step.kind == kAttention) {
      run_attention(attention(), team);
    } else if (step.kind == kExperts) {
      run_experts({step.work, x, at(step.routes), residual, out, rows}, team);
    } else if (team.index == 0) {
      if (step.kind == kGather) return step.gather(step.plan, true, x, rows * step.repeats, out) == 0;
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t source = step.kind == kSelectRows ? call.wanted[row] : row;
        const float* from = x + source * step.input_width + step.first_column;
        std::copy_n(from, step.output_width, out + row * step.output_width);
      }
    }
    return true;
  }
};

}  // namespace

SPECSTEP_EXPORT Fault replay(ReplayCall* call, int64_t threads) {
  const KernelTimer timer;
  const Step *begin = call->steps + call->done, *end = call->steps + call->count;
  const auto is_bad = [&](int64_t row) { return row < 0 || row >= call->batch.rows; };
  if (std::any_of(call->wanted, call->wanted + call->num_wanted, is_bad)) return kWantedRow;
  for (const Step* step = begin; step < end; ++step) {
    if (step->kind != kAttention) continue;
    if (const Fault fault = check_attention(Bound{*call, *step}.attention())) return fault;
  }
  std::atomic<const Step*> late{nullptr};
  Team::run_governed(threads, [&](const Team& team) {
    for (const Step* step = begin; step < end; ++step) {
      if (!Bound{*call, *step}.run(team)) late = step;
      if (step + 1 < end && step[1].kind == kLinear) {
        wait_before_linear(step[1].matrix, team);
      } else {
        team.wait();
      }
      if (late == step) break;
    }
  });
  call->is_late = late != nullptr;
  call->done = (call->is_late ? late + 1 : end) - call->steps;
  if (call->is_late) {
    const Bound gather{*call, *late};
    call->late_output = gather.out, call->late_rows = gather.rows * gather.step.repeats;
  }
  return kNone;
}
