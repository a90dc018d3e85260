#pragma once

#include <memory>
#include <optional>
#include <string>

#include "endpoint/background_receives.h"
#include "endpoint/interpreter.h"
#include "endpoint/profiler.h"
#include "endpoint/side_copy.h"
#include "endpoint/work.h"
#include "trace/channel_trace.h"

namespace shm_tensor {

inline Deadline interruptible(double seconds) {
  return Deadline(seconds, interpreter::check_signals);
}

// Notes that tensors were lost where no caller could be told. A process that would have ended with
// status 0 then ends with 1.
void fail_at_exit();
bool is_failing_at_exit();

// What the receives of a process group need beyond a tag and an `out`.
struct Posting {
  Receive::Place place;
  std::shared_ptr<Claim> claim;
  std::optional<Origin> origin;  // By default, the current stream as it is now.
};

// One rank's end of a channel, in terms of tensors. Thread-safe, and called without the GIL.
//
// It exists before the handshake, and operations may start at once. Python performs the handshake,
// and then calls attach() or the channel's fail().
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  enum class State : std::uint8_t { kConnecting, kOpen, kClosing, kClosed };
  // The timeout for closing a channel that is dropped, or still open at exit.
  static constexpr double kLastChanceSeconds = 5;

  // `name` is a JSON string, for the records. `title` is what the log calls our sends.
  Endpoint(const ChannelOptions& options, double seconds, const std::string& name,
           std::string title);
  ~Endpoint();

  // `id` is the same on both ranks. `gpu` was current as the handshake began, or is -1.
  void attach(std::unique_ptr<Transport> transport, bool verify, const std::string& id,
              const std::string& transport_name, int gpu);
  bool is_open() const { return state_ < State::kClosing && !channel->in_forked_child(); }

  // The blocking calls. A timeout or an interrupt withdraws them. If an interrupt comes too late
  // for that, the call has succeeded, and the interrupt is returned.
  std::exception_ptr send(const at::Tensor& tensor, const Subject& subject);
  std::exception_ptr recv(const Subject& subject, const at::Tensor& out, const Deadline& deadline,
                          at::Tensor& result);
  WorkPtr isend(const at::Tensor& tensor, const Subject& subject);
  // `out` may be undefined, here and in recv().
  WorkPtr irecv(const Subject& subject, const at::Tensor& out, Posting posting = {});
  // Returns the next tensor if all of it is here, and otherwise an undefined one.
  at::Tensor try_recv(const Subject& subject);

  // The eager path (see eager.cpp), which may be called with the GIL. With
  // `is_flat`, the tensor counts as having one dimension, and autograd does not hear of a write.
  bool send_eagerly(const at::Tensor& tensor, const Subject& subject, bool is_flat);
  Channel::Eager receive_eagerly(const at::Tensor& out, const Subject& subject, bool is_flat,
                                 Clock::time_point* wait_began = nullptr);

  // Implements Channel.empty(). `like` has no elements, and gives the dtype and the device.
  at::Tensor empty(const std::vector<std::int64_t>& shape, const at::Tensor& like);
  std::optional<std::string> cuda_route();

  // Finishes the pending sends and closes. A second thread that calls it waits for the first.
  //
  // An unfinished handshake gets `handshake_seconds` to end. At exit, GPU memory is left to the end
  // of the process.
  void close(double seconds, double handshake_seconds, bool is_exit);
  // Closes at once, and drops what is unsent.
  void abort();

  // Returns the channel's CUDA state. The first call creates it, on `device`.
  DevicePath& device_path(at::Device device);
  DevicePath* device_path() const { return device_; }
  // Returns the GPU for a CUDA tensor that is received without `out`, or nothing if there is none.
  std::optional<at::Device> receiving_device() const;

  ProfiledRange profile(const char* action, const Subject& subject,
                        const Descriptor* tensor) const {
    return {action, channel->options().peer, subject, tensor};
  }

  const std::shared_ptr<Channel> channel;
  const double timeout;
  BackgroundReceives background;
  std::atomic<bool> peer_is_busy{false};  // It waits in connect() for another rank.

 private:
  class SendWork;

  void check_open(const char* doing, const Subject& subject) const;
  bool begin_closing();
  void finish_closing(const Deadline& deadline, bool is_exit);
  std::shared_ptr<DeviceLink> link() const;
  at::Tensor allocate(const Descriptor& descriptor, at::Device device);

  const std::string title_;
  const std::shared_ptr<trace::ChannelTrace> trace_;
  std::atomic<State> state_{State::kConnecting};
  std::atomic<std::thread::id> closer_{};
  std::atomic<int> connecting_gpu_{-1};
  std::atomic<bool> has_warned_of_pool_{false};
  std::mutex device_mutex_;
  std::unique_ptr<DevicePath> own_device_;
  std::atomic<DevicePath*> device_{nullptr};
};

}  // namespace shm_tensor
