// Joins the ranks' columns through memory that they share.
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>

#include "export.h"

namespace {

constexpr int64_t kSlotFloats = 1 << 17;
constexpr long kSleepNanoseconds = 10'000'000;

// What one rank writes and the others read. No rank can be more than one call ahead of another,
// so two slots are enough.
struct Outbox {
  alignas(64) std::atomic<uint32_t> calls;
  std::atomic<uint32_t> sleepers;
  int64_t counts[2];
  alignas(64) float slots[2][kSlotFloats];
};

void publish(Outbox& outbox, uint32_t call) {
  outbox.calls = call;
#ifdef __linux__
  if (outbox.sleepers) syscall(SYS_futex, &outbox.calls, FUTEX_WAKE, INT_MAX);
#endif
}

// Spins, and then sleeps until woken. Yielding instead would hand a whole time slice to any busy
// process on the core.
bool wait_for(Outbox& outbox, uint32_t call, int64_t spin_microseconds) {
  using Clock = std::chrono::steady_clock;
  const uint32_t before = call - 1;
  const auto deadline = Clock::now() + std::chrono::microseconds(spin_microseconds);
  do {
    if (outbox.calls != before) return true;
  } while (Clock::now() < deadline);
#ifdef __linux__
  const timespec limit{0, kSleepNanoseconds};
  ++outbox.sleepers;
  syscall(SYS_futex, &outbox.calls, FUTEX_WAIT, before, &limit);
  --outbox.sleepers;
#endif
  return outbox.calls != before;
}

}  // namespace

SPECSTEP_EXPORT int64_t outbox_bytes() { return sizeof(Outbox); }

SPECSTEP_EXPORT int64_t slot_floats() { return kSlotFloats; }

SPECSTEP_EXPORT int64_t gather(const GatherPlan* plan, bool offers, const float* part, int64_t rows,
                               float* whole) {
  Outbox* outboxes = static_cast<Outbox*>(plan->outboxes);
  Outbox& mine = outboxes[plan->rank];
  const uint32_t call = mine.calls + offers, turn = call % 2;
  if (offers) {
    const int64_t count = mine.counts[turn] = rows * plan->widths[plan->rank];
    if (count) std::memcpy(mine.slots[turn], part, count * sizeof(float));
    publish(mine, call);
  }
  int64_t total = 0;
  for (int64_t rank = 0; rank < plan->size; ++rank) {
    Outbox& outbox = outboxes[rank];
    if (!wait_for(outbox, call, offers * plan->spin_microseconds)) return 1 + rank;
    if (outbox.counts[turn] != rows * plan->widths[rank]) return -1 - rank;
    total += plan->widths[rank];
  }
  for (int64_t rank = 0, start = 0; rank < plan->size; start += plan->widths[rank++]) {
    const int64_t width = plan->widths[rank];
    const float* slot = outboxes[rank].slots[turn];
    for (int64_t row = 0; width && row < rows; ++row) {
      std::memcpy(whole + row * total + start, slot + row * width, width * sizeof(float));
    }
  }
  return 0;
}
