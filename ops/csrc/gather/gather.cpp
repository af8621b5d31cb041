// Joins the ranks' columns through memory that they share.
#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>

#include "export.h"

namespace {

constexpr int64_t kSlotFloats = 1 << 17;
constexpr auto kSpin = std::chrono::milliseconds(2);

// What one rank writes and the others read. No rank can be more than one call ahead of another,
// so two slots are enough.
struct Outbox {
  alignas(64) std::atomic<int64_t> calls;
  int64_t counts[2];
  alignas(64) float slots[2][kSlotFloats];
};

// One call's arguments that stay the same for a given layer.
struct Layout {
  Outbox* outboxes;
  const int64_t* widths;
  int64_t rank, size;
};

bool wait_for(const Outbox& outbox, int64_t call, bool spins) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  while (outbox.calls.load(std::memory_order_acquire) < call) {
    if (!spins || std::chrono::steady_clock::now() > deadline) return false;
    sched_yield();  // The peer may need this very core.
  }
  return true;
}

}  // namespace

SPECSTEP_EXPORT int64_t outbox_bytes() { return sizeof(Outbox); }

SPECSTEP_EXPORT int64_t slot_floats() { return kSlotFloats; }

// Offers this rank's `part`, waits a moment for the others', and joins them all in `whole`. If
// `offers` is 0 it only looks again. Returns 0, or 1 + a rank that is late, or -1 - a rank whose
// part has another size.
SPECSTEP_EXPORT int64_t gather(const Layout* layout, int64_t offers, const float* part, int64_t rows,
                      float* whole) {
  Outbox& mine = layout->outboxes[layout->rank];
  const int64_t call = mine.calls.load(std::memory_order_relaxed) + offers, turn = call % 2;
  if (offers) {
    const int64_t count = mine.counts[turn] = rows * layout->widths[layout->rank];
    if (count) std::memcpy(mine.slots[turn], part, count * sizeof(float));
    mine.calls.store(call, std::memory_order_release);
  }
  int64_t total = 0;
  for (int64_t rank = 0; rank < layout->size; ++rank) {
    const Outbox& outbox = layout->outboxes[rank];
    if (!wait_for(outbox, call, offers)) return 1 + rank;
    if (outbox.counts[turn] != rows * layout->widths[rank]) return -1 - rank;
    total += layout->widths[rank];
  }
  for (int64_t rank = 0, start = 0; rank < layout->size; start += layout->widths[rank++]) {
    const int64_t width = layout->widths[rank];
    const float* slot = layout->outboxes[rank].slots[turn];
    for (int64_t row = 0; width && row < rows; ++row) {
      std::memcpy(whole + row * total + start, slot + row * width, width * sizeof(float));
    }
  }
  return 0;
}
