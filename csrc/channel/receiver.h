#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "channel/message.h"
#include "channel/shared_state.h"

namespace shm_tensor {

// The receiving half of a channel. It matches messages with receives by tag, and takes their bytes
// out of the inbox: as a view while the pool has room to spare, and otherwise by copying.
class Receiver {
 public:
  // Wraps a block of the inbox in a Buffer whose destruction calls return_view().
  using MakeView = std::function<Buffer(Extent)>;

  Receiver(SharedState& shared, MakeView make_view);

  void start(const std::shared_ptr<Receive>& receive);
  // Whether no receive is pending, and no message with this tag is here.
  bool is_idle(std::int64_t tag) const {
    return unfinished_ == 0 && (tags_.empty() || tags_.count(tag) == 0);
  }
  // Releases and counts a message that the eager path has copied. Returns its route and number.
  std::pair<Route, std::uint64_t> finish_eagerly(const Frame& frame);
  // Asks the sender for pieces instead of a block, if that is faster. Only for a blocking receive,
  // whose caller stays to do the copying.
  void ask_for_pieces(Receive& receive);
  // Withdraws a pending receive. Its message, if it has one, is requeued for the next receive.
  void cancel(const std::shared_ptr<Receive>& receive, bool leaves_record = true);
  // Keeps a tag's pending receives from being matched, unless a thread waits for one. A new receive
  // with the tag ends that, and so does resume().
  void hold(std::int64_t tag);
  void resume(std::int64_t tag);
  // Requeues the message of a finished receive, which is in its `arrival`.
  void give_back(Receive& receive);
  // Whether a receive would finish without the peer's help. It also exempts the tag's next message
  // from the backlog's limit, so that polling cannot starve.
  bool has_message(std::int64_t tag);
  // Moves up to about one chunk. Returns whether anything changed.
  bool step();

  void on_begin(const Frame& frame, FrameReader& reader);
  void on_data(const Frame& frame, const FrameReader& reader);
  void on_abort();
  // Notes that nothing more will arrive. Messages that are complete can still be received.
  void end(const Error& cause);
  // Fails every receive, and drops all messages, including those that arrive later.
  void close(const Error& cause);

  void return_view(Extent block);
  // Takes in every message from now on, whether or not a receive has asked for it.
  void lift_backlog_limit();

  // Whether a receive is pending, so that any frame may bring work.
  bool expecting() const { return unfinished_ > 0 || (arriving_ && arriving_->receive); }
  bool mid_message() const { return arriving_ != nullptr; }
  bool mid_pieces() const { return arriving_ && arriving_->is_in_pieces(); }
  Error why_stalled(const Receive& receive) const;
  // Whether the backlog is full, and holds up the sender.
  bool is_backlog_full() const;
  std::uint64_t backlog_bytes() const { return backlog_; }
  void list_pending(std::vector<Record>& pending) const;
  void list_unasked(std::vector<Record>& pending) const;

 private:
  using State = Message::State;
  using Memory = Message::Memory;
  using MessagePtr = std::shared_ptr<Message>;
  using Line = std::list<std::shared_ptr<Receive>>;
  struct TagQueue {  // After match(), it has messages or receives, never both.
    std::list<MessagePtr> messages;
    Line receives;
    Line shared_receives;  // Receives from any source. As on gloo, the others go first.

    bool is_held = false;

    Line& line_of(const Receive& receive) { return receive.claim ? shared_receives : receives; }
  };
  using Tags = std::unordered_map<std::int64_t, TagQueue>;

  void match(Tags::iterator tag);
  void finish(const std::shared_ptr<Receive>& receive, const std::optional<Error>& cause = {});
  void withdraw(const std::shared_ptr<Receive>& receive, const Error& cause, bool leaves_record);
  std::optional<Error> why_refused(Receive& receive, const Message& message) const;
  void put_back(const MessagePtr& message);
  void requeue(const MessagePtr& message);
  void drop(const MessagePtr& message);

  void schedule(const MessagePtr& message);
  std::size_t advance(const MessagePtr& message);
  bool find_room(const MessagePtr& message);
  void leave_backlog(Message& message);
  void resume_throttled();
  void complete(Message& message);
  void release(Extent part);
  void return_credit();
  void report_full_backlog();

  SharedState& shared_;
  MakeView make_view_;
  Tags tags_;
  MessagePtr arriving_;
  std::unordered_map<const Receive*, MessagePtr> matched_;
  std::deque<MessagePtr> runnable_;
  std::deque<MessagePtr> throttled_;  // Waiting for room in the backlog.
  std::uint64_t begun_ = 0;
  std::uint64_t places_ = 0;
  std::size_t unfinished_ = 0;
  std::uint64_t inline_messages_ = 0;  // Arrived, and not yet delivered or dropped.
  std::uint64_t credits_owed_ = 0;
  std::uint64_t viewed_bytes_ = 0;
  std::uint64_t backlog_ = 0;
  std::uint64_t backlog_limit_;
  std::optional<Error> ended_;
  bool is_out_of_memory_ = false;  // That, and not the limit, last throttled a message.
  bool closed_ = false;
  bool sender_is_gone_ = false;
};

}  // namespace shm_tensor
