#pragma once

#include <deque>

#include "os/wakeup.h"
#include "pair.h"

namespace shm_tensor::testing {

// A peer that says exactly these frames, and then dies.
class ScriptedPeer final : public Transport {
 public:
  static constexpr std::size_t kPoolBytes = 4096;

  explicit ScriptedPeer(std::deque<Frame> script) : script_(std::move(script)) {
    // On the heap, so that ASan sees an access beyond the end.
    static const Pool pool{allocate_heap(kPoolBytes + kStagingBytes), kPoolBytes, nullptr};
    inbox_ = outbox_ = pool;
  }

  std::size_t chunk_bytes() const override { return 1024; }
  bool post(const Frame&, bool) override { return ++posted_ > 0; }
  bool poll(Frame& frame) override {
    if (script_.empty()) return false;
    frame = script_.front();
    script_.pop_front();
    return true;
  }
  std::uint64_t delivered() const override { return posted_; }
  std::optional<std::string> loss() const override { return "its script has ended"; }
  void arm(Interest) override {}
  void sleep(Clock::duration limit) override {
    pollfd bell{bell_.fd().get(), POLLIN, 0};
    if (poll_for(&bell, 1, limit)) bell_.clear();
  }
  void wake() override { bell_.ring(); }

 private:
  std::deque<Frame> script_;
  std::uint64_t posted_ = 0;
  Doorbell bell_;
};

}  // namespace shm_tensor::testing
