// Chooses how many threads a pass takes, from how the last passes fared.
//
// A team moves in step, so whenever one thread loses its core to another process, all of them
// stand still. Fewer threads that keep their cores are then faster. The bits stay the same.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

class Governor {
 public:
  // Times are in seconds.
  int64_t threads(int64_t asked, double now) {
    if (resting_ && now > rest_until_) resting_ = 0, seconds_ = lost_ = 0;
    return std::max<int64_t>(asked - resting_, 1);
  }

  // `lost` is the time that the pass's threads spent ready to run but without a core, summed.
  void note(int64_t threads, double seconds, double lost, double now) {
    if (threads == 1) return;
    seconds_ += seconds, lost_ += lost;
    if (seconds_ < kWindow) return;
    const double cores_lost = lost_ / seconds_;
    seconds_ = lost_ = 0;
    if (cores_lost * threads < kLeastIdleThreads) {
      if (!resting_) rest_ = kShortestRest;
      return;
    }
    // A passing disturbance costs one short rest. While it lasts, the rests grow.
    if (!resting_) rest_until_ = now + rest_, rest_ = std::min(2 * rest_, kLongestRest);
    resting_ += std::clamp<int64_t>(std::ceil(cores_lost), 1, threads - 1);
  }

 private:
  static constexpr double kWindow = 0.06, kShortestRest = 0.1, kLongestRest = 1.6;
  // The threads' worth of standing still from which it pays to rest one.
  static constexpr double kLeastIdleThreads = 0.7;

  int64_t resting_ = 0;
  double seconds_ = 0, lost_ = 0, rest_ = kShortestRest, rest_until_ = 0;
};
