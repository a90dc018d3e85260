#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <thread>

#include "channel/receiver.h"
#include "channel/sender.h"
#include "os/lease.h"
#include "os/spin.h"
#include "os/wakeup.h"

namespace shm_tensor {

// Tagged messages to and from one peer, over any transport. Safe for several threads.
//
// Whichever thread is in a call does the work, so a busy channel needs no other thread and no
// system call. A progress thread sleeps on the transport, and works when nobody else does.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // Sees a message's first bytes while the rest is still coming.
  using OnArrival = std::function<void(const Descriptor&, const Arrival&)>;

  // The result must be closed: the progress thread keeps it alive until then.
  static std::shared_ptr<Channel> open(std::unique_ptr<Transport> transport,
                                       const ChannelOptions& options);

  // These do what can be done now, and never wait for the peer.
  void start(const std::shared_ptr<Send>& send);
  void start(const std::shared_ptr<Receive>& receive);
  bool test(Operation& operation);
  // Whether a receive would finish without the peer's help.
  bool has_message(std::int64_t tag);
  // Receives a message that is already here, if there is one. Give it no interrupt check.
  std::shared_ptr<Receive> try_receive(const Subject& subject, const Deadline& deadline,
                                       bool host_only = false);

  // These throw the operation's error. After a timeout it is still pending.
  void wait(const std::shared_ptr<Send>& send, const Deadline& deadline);
  void wait(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
            const OnArrival& on_arrival = nullptr);

  // Start and wait. A timeout or an interrupt withdraws the operation. An interrupt that comes too
  // late for that is returned instead of thrown: the operation has succeeded.
  std::exception_ptr run(const std::shared_ptr<Send>& send, const Deadline& deadline);
  std::exception_ptr run(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                         const OnArrival& on_arrival = nullptr);

  // The short way for small tensors. What it refuses must go the way above.
  enum class Eager : std::uint8_t { kDone, kNothingYet, kRefused };
  bool send_eagerly(const EagerTensor& tensor);
  Eager receive_eagerly(const EagerTensor& out, Clock::time_point wait_began = {});
  // Waits some microseconds at most, after kNothingYet. Returns when it began.
  Clock::time_point spin_for_frame();

  // Takes a pending operation back, unless it is too late or another with its tag waits behind it.
  bool withdraw(const std::shared_ptr<Send>& send);
  bool withdraw(const std::shared_ptr<Receive>& receive);
  // Whether a send has succeeded, or its last frame is posted and only a failure can stop it.
  bool is_committed(const std::shared_ptr<Send>& send);
  // Lets go of what finished operations hold, as every other call does too.
  void drop_finished();

  // Memory that is sent without a copy. Empty if the pool has no room just now.
  Buffer allocate(std::size_t size);

  // Waits for pending sends and tells the peer. Closes even if it throws.
  void close(const Deadline& deadline);
  // Closes at once. To the peer it is as if we had died.
  void abort();

  // The progress thread calls this once, when a kUrgentTag message comes, and when the peer goes.
  void set_attendant(std::function<void()> attendant);
  // Why nothing more will come from the peer.
  std::optional<Error> ending();
  bool peer_died();

  Snapshot snapshot();
  void set_observer(std::shared_ptr<ChannelObserver> observer);
  // Makes the peer's observer hear on_dump_request().
  void request_dump(std::uint64_t request);
  // Keeps the calling thread from dropping callers' tensors, which can take the GIL.
  static void mark_background_thread();

  Stats stats();
  // For copies and misses that happen outside the channel.
  void count(std::uint64_t Stats::* counter);
  std::pair<Pool, Pool> outbox_and_inbox();
  std::size_t pool_bytes() const { return pool_bytes_; }
  const ChannelOptions& options() const { return link_.options; }
  bool in_forked_child() const { return fork_guard_.in_child(); }
  Error explain(const char* doing, const Subject& subject, const Error& cause) const {
    return link_.explain(doing, subject, cause);
  }

 private:
  class Call;
  class HeldBlock;
  using Lock = std::unique_lock<std::mutex>;

  Channel(std::unique_ptr<Transport> transport, const ChannelOptions& options);

  bool step();
  bool read_frames();
  void on_frame(const Frame& frame);
  Lock lock_if_idle();
  bool peek();
  bool join_next_chunk(std::size_t size);
  template <typename Condition>
  bool spin_until(const Condition& condition, Clock::time_point began);
  Snapshot take_snapshot() const;
  void begin_closing();
  void end(const Error& cause);
  Interest interest() const;
  void hand_over();
  void run_progress_thread();
  bool on_progress_thread() const { return std::this_thread::get_id() == progress_thread_id_; }
  void shut_down(Call& call);
  void discard_unused_pages();

  template <typename Done, typename Between>
  bool drive(Call& call, const Deadline& deadline, Operation* awaited, Done done, Between between);
  bool sleep(Call& call, Clock::duration limit, const std::function<bool()>& done);
  void await(Call& call, Send& send, const Deadline& deadline);
  void await(Call& call, Receive& receive, const Deadline& deadline, const OnArrival& on_arrival);
  std::exception_ptr run(Call& call, const std::shared_ptr<Receive>& receive,
                         const Deadline& deadline, const OnArrival& on_arrival);
  Buffer lease(const Pool& pool, Extent block, bool incoming);

  ForkGuard fork_guard_;
  FairMutex mutex_;
  Link link_;
  std::shared_ptr<Wakeup> changed_;  // Sleeping callers wait for it.
  const std::size_t pool_bytes_;
  const bool spins_;
  const bool shares_memory_;
  FrameReader reader_;
  Sender sender_;
  Receiver receiver_;
  std::uint64_t frames_read_;
  Frame next_frame_;  // Taken off the transport, and not yet acted on, if `has_next_frame_`.
  bool has_next_frame_ = false;
  std::optional<Error> ending_;
  PeerState peer_state_ = PeerState::kConnected;
  std::shared_ptr<ChannelObserver> observer_;
  std::vector<Record> left_at_close_;  // Unasked messages and polls.
  std::function<void()> attendant_;
  int drivers_ = 0;   // Callers that are awake in a wait.
  int sleepers_ = 0;  // Callers that count on the progress thread.
  bool stopping_ = false;
  bool napping_ = false;  // The progress thread will wake by itself in a moment.
  std::thread progress_thread_;
  std::thread::id progress_thread_id_;
};

}  // namespace shm_tensor
