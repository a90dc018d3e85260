#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <thread>

#include "channel/receiver.h"
#include "channel/sender.h"
#include "os/fair_mutex.h"
#include "os/lease.h"
#include "os/spin.h"
#include "os/wakeup.h"

namespace shm_tensor {

// Sends and receives tagged messages with one peer, over any transport. Thread-safe.
//
// A thread that is in a call does the work itself, so a busy channel needs no other thread and no
// system call. A progress thread sleeps on the transport, and works when no caller does.
//
// One mutex guards it, and is held for about one chunk at a time. The progress thread never waits
// for the GIL, which destroying a tensor can need, so tensors are set aside for another thread.
// Nothing waits for a GPU under the mutex, or without a deadline.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // Called with the first bytes of a staged GPU tensor, while the rest is still arriving.
  using OnArrival = std::function<void(const Descriptor&, const Arrival&)>;

  // Creates a channel that is connecting. Operations can start at once, and queue as any others do.
  explicit Channel(ChannelOptions options);

  // Ends the handshake. The channel must then be closed: the progress thread keeps it alive. Both
  // ranks pass the same `verify`. Throws if the channel has been closed meanwhile.
  void attach(std::unique_ptr<Transport> transport, bool verify);
  // Ends the handshake with an error, which every operation then gets.
  void fail(const Error& cause);
  // Waits for the handshake's end, and throws its error. `or_until` ends the wait once it is set.
  void wait_connected(const Deadline& deadline, const std::atomic<bool>* or_until = nullptr);
  // Makes the waiting callers look at their conditions again.
  void wake_callers();
  bool has_connected() const { return has_connected_; }

  // Start an operation, or test whether it is done. These never wait for the peer.
  void start(const std::shared_ptr<Send>& send);
  void start(const std::shared_ptr<Receive>& receive);
  bool test(Operation& operation);
  // Whether a receive would finish without the peer's help.
  bool has_message(std::int64_t tag);
  // Receives a fully arrived message, or returns null. `deadline` must have no interrupt check.
  std::shared_ptr<Receive> try_receive(const Subject& subject, const Deadline& deadline,
                                       bool host_only = false);

  // Wait for an operation, and throw its error. After a timeout it is still pending.
  void wait(const std::shared_ptr<Send>& send, const Deadline& deadline);
  void wait(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
            const OnArrival& on_arrival = nullptr);

  // Start an operation and wait for it. A timeout or an interrupt withdraws it. If an interrupt
  // comes too late for that, the operation has succeeded, and the interrupt is returned, not
  // thrown.
  std::exception_ptr run(const std::shared_ptr<Send>& send, const Deadline& deadline);
  std::exception_ptr run(const std::shared_ptr<Receive>& receive, const Deadline& deadline,
                         const OnArrival& on_arrival = nullptr);

  // The eager path for small tensors (see eager.cpp). What it refuses must go through run().
  enum class Eager : std::uint8_t { kDone, kNothingYet, kRefused };
  bool send_eagerly(const EagerTensor& tensor);
  // With `wait_began`, it spins for two microseconds if that is zero, and then sets it.
  Eager receive_eagerly(const EagerTensor& out, Clock::time_point* wait_began = nullptr);
  // Spins for a frame after kNothingYet, for microseconds at most.
  void spin_for_frame();

  // Cancel a pending operation. They return false if it is too late. A send also stays if a later
  // one with its tag is queued, which the peer would take for it. Later receives with a withdrawn
  // one's tag take no message until they are asked for, since it may be posted again.
  bool withdraw(const std::shared_ptr<Send>& send);
  bool withdraw(const std::shared_ptr<Receive>& receive);
  // Settles a send that has timed out and cannot be withdrawn. Returns whether it has been sent.
  //
  // If its last frame is posted and does not leave within a second, this ends the channel and
  // throws, since a second try could make the tensor arrive twice.
  bool settle(const std::shared_ptr<Send>& send);
  // Requeues the message of a finished receive that could not be delivered. The next receive gets
  // it, with its `progress`.
  void give_back(Receive& receive);
  // Whether a send is pending.
  bool is_sending();
  // Destroys what finished operations still hold. Every other call does that too.
  void drop_finished();
  // Buffers whatever the peer still sends. For a peer that is closing, and has little left to send.
  void lift_backlog_limit();

  // Allocates pool memory, which can be sent without a copy. Returns null if the pool is full.
  Buffer allocate(std::size_t size);

  // Waits for pending sends, tells the peer, and shuts down. It throws if a send has not left and
  // no caller has heard why, and closes all the same.
  void close(const Deadline& deadline);
  // Closes at once. To the peer it looks as if we had died.
  void abort();

  // Sets a function for the progress thread to call without the mutex: once now, whenever a
  // kUrgentTag message arrives, and when the channel ends.
  void set_control_handler(std::function<void()> handler);
  // Returns why nothing more will come from the peer, if that is so.
  std::optional<Error> ending();
  bool peer_died();

  Snapshot snapshot();
  void set_observer(std::shared_ptr<ChannelObserver> observer);
  // Asks the peer to write its records. Its observer gets on_dump_request().
  void request_dump(std::uint64_t request);
  // Stops the calling thread from destroying callers' tensors, which can take the GIL.
  static void mark_background_thread();

  Stats stats();
  // Increments a counter, for copies and pool misses that happen outside the channel.
  void count(std::uint64_t Stats::* counter);
  std::pair<Pool, Pool> outbox_and_inbox();
  // These three are for a channel that has connected.
  std::size_t pool_bytes() const { return pool_bytes_; }
  bool verifies() const { return shared_.verify; }
  std::shared_ptr<Socket> lifeline();

  const ChannelOptions& options() const { return shared_.options; }
  bool in_forked_child() const { return fork_guard_.in_child(); }
  Error explain(const char* doing, const Subject& subject, const Error& cause) const {
    return shared_.explain(doing, subject, cause);
  }

 private:
  class Call;
  class HeldBlock;
  using Lock = std::unique_lock<std::mutex>;

  bool step();
  bool read_frames();
  void on_frame(const Frame& frame);
  Lock lock_if_idle();
  bool peek();
  bool join_next_chunk(std::size_t size);
  template <typename Condition>
  bool spin_until(const Condition& condition, Clock::time_point& now,
                  std::chrono::microseconds limit = std::chrono::microseconds(20));
  Snapshot take_snapshot() const;
  void begin_closing();
  void end(const Error& cause);
  void break_off(const Error& cause);
  void throw_error(const Operation& operation);
  bool settle(Call& call, const std::shared_ptr<Send>& send);
  Interest interest() const;
  void delegate_progress();
  void run_progress_thread();
  bool on_progress_thread() const { return std::this_thread::get_id() == progress_thread_id_; }
  void shut_down(Call& call);
  void discard_unused_pages();

  template <typename Done, typename Between>
  bool wait_until(Call& call, const Deadline& deadline, Operation* awaited, Done done,
                  Between between);
  bool sleep(Call& call, Clock::duration limit, const std::function<bool()>& done);
  void await(Call& call, Send& send, const Deadline& deadline);
  void await(Call& call, Receive& receive, const Deadline& deadline, const OnArrival& on_arrival);
  std::exception_ptr run(Call& call, const std::shared_ptr<Receive>& receive,
                         const Deadline& deadline, const OnArrival& on_arrival);
  Buffer lease(const Pool& pool, Extent block, bool incoming);

  ForkGuard fork_guard_;
  FairMutex mutex_;
  SharedState shared_;
  std::shared_ptr<Wakeup> changed_ = std::make_shared<Wakeup>();  // Sleeping callers wait on it.
  std::atomic<bool> has_connected_{false};
  std::size_t pool_bytes_ = 0;
  bool spins_ = false;
  bool shares_memory_ = false;
  FrameReader reader_{0};
  Sender sender_;
  Receiver receiver_;
  std::uint64_t frames_read_ = 0;
  Frame next_frame_;  // If `has_next_frame_`, it has been polled but not yet handled.
  bool has_next_frame_ = false;
  std::optional<Error> ending_;
  PeerState peer_state_ = PeerState::kUnknown;
  std::shared_ptr<ChannelObserver> observer_;
  std::vector<Record> left_at_close_;  // Messages never received, and polls, as of the close.
  std::function<void()> control_handler_;
  int active_waiters_ = 0;    // Callers that are awake in wait_until(), and make progress.
  int sleeping_waiters_ = 0;  // Callers that sleep, and rely on the progress thread.
  bool stopping_ = false;
  bool napping_ = false;  // The progress thread is polling for a GPU, and needs no wake-up.
  std::thread progress_thread_;
  std::thread::id progress_thread_id_;
};

}  // namespace shm_tensor
