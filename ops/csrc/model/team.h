// The threads of one parallel region, which may run many kernels before they part.
#pragma once

#include <ctime>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
inline int omp_get_num_threads() { return 1; }
#endif

#include "governor.h"
#include "runtime.h"

inline double seconds_on(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

// One thread's view of its team. Every thread must call `wait` and `share` in the same order.
class Team {
 public:
  const int64_t index, size;

  // Runs `body(team)` on each of PyTorch's OpenMP threads.
  template <class Body>
  static void run(int64_t threads, Body body) {
    static thread_local Scratch scratch;
    Shared shared(scratch);
#pragma omp parallel num_threads(threads)
    body(Team(shared));
  }

  // The same for a whole pass, on fewer threads while other processes take their cores.
  template <class Body>
  static void run_governed(int64_t asked, Body body) {
    static thread_local Governor governor;
    const double start = seconds_on(CLOCK_MONOTONIC);
    const int64_t threads = governor.threads(asked, start);
    std::atomic<int64_t> lost_nanoseconds{0};
    run(threads, [&](const Team& team) {
      const double ran_before = seconds_on(CLOCK_THREAD_CPUTIME_ID);
      body(team);
      const double ran = seconds_on(CLOCK_THREAD_CPUTIME_ID) - ran_before;
      lost_nanoseconds += int64_t(1e9 * (seconds_on(CLOCK_MONOTONIC) - start - ran - team.slept_));
    });
    const double end = seconds_on(CLOCK_MONOTONIC);
    governor.note(threads, end - start, 1e-9 * lost_nanoseconds, end);
  }

  // Waits for the others, and starts `claim` from 0 again. It spins, because OpenMP's barrier
  // makes a system call, and a small model's kernels last only microseconds.
  void wait() const {
    wait([] { return false; });
  }

  // The same, calling `chore` meanwhile for as long as it returns true.
  template <class Chore>
  void wait(Chore chore) const {
    const int64_t round = shared_.round.load(std::memory_order_relaxed);
    if (++shared_.arrived == size) {
      shared_.arrived.store(0, std::memory_order_relaxed);
      shared_.claimed.store(0, std::memory_order_relaxed);
      shared_.round.store(round + 1, std::memory_order_release);
      return;
    }
    const auto is_waiting = [&] { return shared_.round.load(std::memory_order_acquire) == round; };
    while (is_waiting() && chore()) continue;
    for (int64_t spins = 0; is_waiting(); ++spins) {
      if (spins < kSpins) {
        relax();
      } else if (spins < 2 * kSpins) {
        std::this_thread::yield();
      } else {
        // Whoever is late has lost its core, and may need this one.
        const double start = seconds_on(CLOCK_MONOTONIC);
        std::this_thread::sleep_for(std::chrono::microseconds(20));
        slept_ += std::min(seconds_on(CLOCK_MONOTONIC) - start, kLongestSleep);
      }
    }
  }

  // Calls `body(range)` for this thread's pieces of `count` items. Its first piece is its own,
  // and the rest go to whoever is free, ever smaller, so a slowed core holds nobody up.
  template <class Body>
  void claim(int64_t count, int64_t least, Body body) const {
    Range mine = first_claim(count, least);
    const int64_t base = mine.size() * size;
    while (mine.begin < count) {
      body(mine.overlap({0, count}));
      if (base >= count) return;
      const int64_t left = count - base - shared_.claimed.load(std::memory_order_relaxed);
      const int64_t next = piece(left, least);
      mine.begin = base + shared_.claimed.fetch_add(next, std::memory_order_relaxed);
      mine.end = mine.begin + next;
    }
  }

  // The first piece that `claim` gives this thread. It may reach past `count`.
  Range first_claim(int64_t count, int64_t least) const {
    const int64_t items = std::min(piece(count, least), ceil_div(count, size));
    return {index * items, (index + 1) * items};
  }

  // Returns the same memory to every thread.
  template <class T>
  T* share(int64_t count) const {
    if (!shared_.scratch.holds<T>(count)) {
      wait();
      if (index == 0) shared_.scratch.get<T>(count);
      wait();
    }
    return shared_.scratch.get<T>(count);
  }

 private:
  static constexpr int64_t kSpins = 1000;
  static constexpr double kLongestSleep = 200e-6;  // Beyond it, the sleeper waited for a core.

  struct Shared {
    explicit Shared(Scratch& memory) : scratch(memory) {}

    Scratch& scratch;
    alignas(kCacheLine) std::atomic<int64_t> arrived{0};
    std::atomic<int64_t> round{0};
    alignas(kCacheLine) std::atomic<int64_t> claimed{0};
  };

  int64_t piece(int64_t left, int64_t least) const { return std::max(least, left / (2 * size)); }

  explicit Team(Shared& shared)
      : index(omp_get_thread_num()), size(omp_get_num_threads()), shared_(shared) {}

  Shared& shared_;
  mutable double slept_ = 0;
};
