// Python's ways into the kernels: one call, or a recorded run of calls in one parallel region.
#include "kernels.h"

template <class Call>
struct Threaded {
  Call call;
  int64_t threads;
};

SPECSTEP_EXPORT int linear(const Threaded<LinearCall>& work) {
  const KernelTimer timer;
  Team::run(work.threads, [&](const Team& team) { run_linear(work.call, team); });
  return kNone;
}

SPECSTEP_EXPORT int attention(const Threaded<AttentionCall>& work) {
  const KernelTimer timer;
  if (const Fault fault = check_attention(work.call)) return fault;
  Team::run(work.threads, [&](const Team& team) { run_attention(work.call, team); });
  return kNone;
}

// A recorded call. Its tensors are numbered, and its other arguments lie at `fixed`.
struct Step {
  struct Linear {
    Matrix matrix;
    Norm norm;
  };
  struct Attention {
    Spec spec;
    Pages pages;
  };

  const void* fixed;
  int64_t is_attention, input, residual, output;
};

struct Replay {
  const Step* steps;
  int64_t count;
  float* const* tensors;  // The first is null, and stands for no residual.
  Batch batch;

  LinearCall linear(const Step& step) const {
    const auto& [matrix, norm] = *static_cast<const Step::Linear*>(step.fixed);
    const float *x = tensors[step.input], *residual = tensors[step.residual];
    return {matrix, norm, x, residual, tensors[step.output], batch.rows};
  }
  AttentionCall attention(const Step& step) const {
    const auto& [spec, pages] = *static_cast<const Step::Attention*>(step.fixed);
    return {spec, pages, batch, tensors[step.input], tensors[step.output]};
  }
};

SPECSTEP_EXPORT int replay(const Threaded<Replay>& work) {
  const KernelTimer timer;
  const Replay& call = work.call;
  const Step* end = call.steps + call.count;
  for (const Step* step = call.steps; step < end; ++step) {
    if (!step->is_attention) continue;
    if (const Fault fault = check_attention(call.attention(*step))) return fault;
  }
  Team::run(work.threads, [&](const Team& team) {
    for (const Step* step = call.steps; step < end; ++step) {
      if (step->is_attention) {
        run_attention(call.attention(*step), team);
      } else {
        run_linear(call.linear(*step), team);
      }
      team.wait();
    }
  });
  return kNone;
}
