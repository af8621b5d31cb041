// `Backend.experts`, in stages. The rows' choices are sorted by expert, so that each expert that is
// woken takes all its rows through one call of the linear kernel, whatever its format.
#include <algorithm>

#include "kernels.h"

namespace {

// Entry `i` has two jobs: it describes choice `i % top_k` of row `i / top_k`, and sorted place `i`.
struct __attribute__((may_alias)) Route {
  int32_t expert, place;
  float share;
  int32_t expert_at_place;
};
static_assert(sizeof(Route) == kRouteWords * sizeof(float));

// This thread's even part of `count` items.
Range part_of(int64_t count, const Team& team) {
  return {count * team.index / team.size, count * (team.index + 1) / team.size};
}

// Only a higher score displaces another, so a tie keeps the lower number and NaN does no harm.
void choose(const ExpertWork& work, const float* scores, Route* best) {
  for (int64_t expert = 0; expert < work.count; ++expert) {
    int64_t at = std::min(expert, work.top_k);
    for (; at > 0 && scores[expert] > scores[best[at - 1].expert]; --at) {
      if (at < work.top_k) best[at].expert = best[at - 1].expert;
    }
    if (at < work.top_k) best[at].expert = expert;
  }
}

void weigh(const ExpertWork& work, const float* scores, Route* best) {
  static thread_local Scratch scratch;
  float* odds = scratch.get<float>(work.count);
  for (int64_t i = 0; i < work.count; i += kLanes) {
    const Floats below_top = load_some(scores + i, work.count - i) - scores[best->expert];
    store_some(odds + i, exponential(below_top), work.count - i);
  }
  float total = 0;
  for (int64_t i = 0; i < (work.normalizes ? work.top_k : work.count); ++i) {
    total += odds[work.normalizes ? best[i].expert : i];
  }
  for (int64_t i = 0; i < work.top_k; ++i) best[i].share = odds[best[i].expert] / total;
}

void sort_by_expert(const ExpertWork& work, Route* routes, int64_t count) {
  static thread_local Scratch scratch;
  int32_t* next = scratch.get<int32_t>(work.count + 1);
  std::fill_n(next, work.count + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++next[routes[i].expert + 1];
  for (int64_t expert = 0; expert < work.count; ++expert) next[expert + 1] += next[expert];
  for (int64_t i = 0; i < count; ++i) {
    routes[i].place = next[routes[i].expert]++;
    routes[routes[i].place].expert_at_place = routes[i].expert;
  }
}

void route(const ExpertWork& work, const ExpertsCall& call, const Team& team) {
  Route* routes = reinterpret_cast<Route*>(call.out);
  const Range rows = part_of(call.rows, team);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    choose(work, call.x + row * work.count, routes + row * work.top_k);
    weigh(work, call.x + row * work.count, routes + row * work.top_k);
  }
  team.wait();
  if (team.index == 0) sort_by_expert(work, routes, call.rows * work.top_k);
}

void spread(const ExpertWork& work, const ExpertsCall& call, const Route* routes, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Route* own = routes + row * work.top_k;
    const float* x = call.x + row * work.width;
    for (int64_t i = 0; i < work.top_k; ++i) {
      float* out = call.out + own[i].place * work.width;
      if (i == 0 && work.norm.weight) {
        apply_norm(work.norm, x, out);
        x = out;
      } else {
        std::copy_n(x, work.width, out);
      }
    }
  }
}

void multiply(const ExpertWork& work, const ExpertsCall& call, const Route* routes,
              const Team& team) {
  const int64_t count = call.rows * work.top_k;
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const int32_t expert = routes[begin].expert_at_place;
    while (end < count && routes[end].expert_at_place == expert) ++end;
    const Matrix& matrix = work.matrices[expert];
    if (begin > 0) wait_before_linear(matrix, team);
    const float* x = call.x + begin * matrix.inputs;
    run_linear({matrix, {}, x, nullptr, call.out + begin * matrix.outputs, end - begin}, team);
  }
}

void mix(const ExpertWork& work, const ExpertsCall& call, const Route* routes, Range rows) {
  const int64_t width = work.width;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Route* own = routes + row * work.top_k;
    for (int64_t column = 0; column < width; column += kLanes) {
      const int64_t left = width - column, at = row * width + column;
      Floats sum = {};
      for (int64_t i = 0; i < work.top_k; ++i) {
        sum += load_some(call.x + own[i].place * width + column, left) * own[i].share;
      }
      if (call.residual) sum += load_some(call.residual + at, left);
      store_some(call.out + at, sum, left);
    }
  }
}

}  // namespace

void run_experts(const ExpertsCall& call, const Team& team) {
  const ExpertWork& work = *call.work;
  if (work.stage == kRoute) return route(work, call, team);
  const Route* routes = reinterpret_cast<const Route*>(call.routes);
  if (work.stage == kMultiply) return multiply(work, call, routes, team);
  (work.stage == kSpread ? spread : mix)(work, call, routes, part_of(call.rows, team));
}
