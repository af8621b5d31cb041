// Python's ways into the kernels: one call, or a recorded run of calls in one parallel region.
#include <algorithm>
#include <atomic>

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
  // Some of the input's columns: a rank's share of a residual.
  struct Columns {
    int64_t start, width, total;
  };
  // `gather` of `gather/gather.cpp`, which returns 0 once it has every rank's columns.
  struct Gather {
    int64_t (*call)(const void*, int64_t, const float*, int64_t, float*);
    const void* layout;
  };
  enum Kind : int64_t { kLinear, kAttention, kColumns, kGather };

  const void* fixed;
  Kind kind;
  int64_t input, residual, output;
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
  void copy_columns(const Step& step) const {
    const auto& [start, width, total] = *static_cast<const Step::Columns*>(step.fixed);
    for (int64_t row = 0; row < batch.rows; ++row) {
      const float* from = tensors[step.input] + row * total + start;
      std::copy_n(from, width, tensors[step.output] + row * width);
    }
  }
  bool gather(const Step& step) const {
    const auto& [call, layout] = *static_cast<const Step::Gather*>(step.fixed);
    return call(layout, 1, tensors[step.input], batch.rows, tensors[step.output]) == 0;
  }
};

// Returns a `Fault`, or -1 - the index of a gather that the caller must finish before going on.
SPECSTEP_EXPORT int replay(const Threaded<Replay>& work) {
  const KernelTimer timer;
  const Replay& call = work.call;
  const Step* end = call.steps + call.count;
  for (const Step* step = call.steps; step < end; ++step) {
    if (step->kind != Step::kAttention) continue;
    if (const Fault fault = check_attention(call.attention(*step))) return fault;
  }
  std::atomic<const Step*> unfinished{nullptr};
  Team::run(work.threads, [&](const Team& team) {
    for (const Step* step = call.steps; step < end; ++step) {
      if (step->kind == Step::kAttention) {
        run_attention(call.attention(*step), team);
      } else if (step->kind == Step::kLinear) {
        run_linear(call.linear(*step), team);
      } else if (team.index == 0) {
        if (step->kind == Step::kColumns) call.copy_columns(*step);
        if (step->kind == Step::kGather && !call.gather(*step)) unfinished = step;
      }
      if (step + 1 < end && step[1].kind == Step::kLinear) {
        wait_before_linear(call.linear(step[1]).matrix, team);
      } else {
        team.wait();
      }
      if (unfinished == step) break;
    }
  });
  return unfinished ? -1 - (unfinished - call.steps) : 0;
}
