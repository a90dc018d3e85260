// The CUDA IPC handshake, in which one rank's device pool is opened by the other.
//
// The sender writes a test pattern into its pool and sends a DeviceOffer. The receiver opens the
// pool, reads the pattern and sends a DeviceAnswer. Neither host waits for its GPU or its peer:
// each record leaves once the GPU work behind it is done.

#include "device/device_link.h"
#include "device/pool_layout.h"
#include "device/records.h"

namespace shm_tensor {
namespace {

constexpr const char* kClosing = "the channel is closing";

}  // namespace

void DeviceLink::refuse_offer_at_close(Channel& channel) {
  channel.set_control_handler([&channel] {
    try {
      // Leave the close notice queued, for a link that another thread may be creating.
      if (channel.has_message(kDeviceCloseTag) &&
          poll_record<DeviceOffer>(channel, kDeviceOfferTag)) {
        send_record(channel, kDeviceAnswerTag, DeviceAnswer{Text<512>(kClosing)});
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the peer then keeps its pool.
    }
  });
}

void DeviceLink::give_up_ipc(const std::string& why) {
  ipc_ = Ipc::kFailed;
  why_staged_ = why;
}

// Creates our pool and offers it to the peer, unless that has been tried.
void DeviceLink::offer_pool() {
  if (ipc_ != Ipc::kUntried || is_ending()) return;
  std::shared_ptr<cuda::OwnPool> pool;
  try {
    pool = memory_.make<cuda::OwnPool>(gpu_, channel_->pool_bytes());
  } catch (const Error& error) {
    return give_up_ipc(error.what());
  }
  const auto pattern = std::make_shared<cuda::Pattern>(cuda::known_pattern());
  staging().upload(pool->pattern_address(), {pattern, reinterpret_cast<std::byte*>(pattern.get())},
                   sizeof *pattern, gpu_->control_stream());
  const auto uploaded = std::make_shared<cuda::Event>(gpu_, false);
  uploaded->record(gpu_->control_stream());
  offer_ = send_record_when(*channel_, kDeviceOfferTag, pool->offer(),
                            [uploaded](const DeviceOffer&) { return uploaded->reached(); });
  own_ = std::move(pool);
  ipc_ = Ipc::kOffered;
}

// Handles the peer's answer to our offer, if it has arrived.
void DeviceLink::read_answer() {
  if (ipc_ != Ipc::kOffered) return;
  const auto answer = poll_record<DeviceAnswer>(*channel_, kDeviceAnswerTag);
  if (!answer) return;
  if (!answer->refusal.str().empty()) {
    if (answer->is_open == 0) own_.reset();
    return give_up_ipc("on the peer: " + answer->refusal.str());
  }
  try {
    if (!is_ending()) own_->accept(*answer, imports_);
    ipc_ = Ipc::kWorking;
  } catch (const Error& error) {
    give_up_ipc(error.what());
  }
}

// Opens the peer's pool or refuses it, if its offer has arrived.
void DeviceLink::answer_offer() {
  if (answered_) return;
  const auto offer = poll_record<DeviceOffer>(*channel_, kDeviceOfferTag);
  if (!offer) return;
  answered_ = true;
  if (channel_->ending()) return;
  DeviceAnswer answer;
  std::string refusal = is_ending() ? kClosing : forbids_ipc_;
  try {
    if (refusal.empty()) peers_ = memory_.make<cuda::PeerPool>(gpu_, *offer, answer, imports_);
  } catch (const Error& error) {
    refusal = error.what();
    if (ipc_ == Ipc::kUntried) why_staged_ = refusal;
  }
  answer.refusal = Text<512>(refusal);
  answer.is_open = peers_ != nullptr;
  send_record_when(*channel_, kDeviceAnswerTag, answer, [pool = peers_](DeviceAnswer& unsent) {
    if (pool && !pool->check_pattern()) return false;
    if (pool && !pool->works()) unsent.refusal = Text<512>("a test pattern arrived damaged");
    return true;
  });
}

std::string DeviceLink::route() {
  const std::lock_guard lock(mutex_);
  read_answer();
  return describe_route();
}

std::optional<std::string> DeviceLink::newly_settled_route() {
  if (route_is_settled_ || channel_->ending()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  offer_pool();
  read_answer();
  const bool is_settled = ipc_ == Ipc::kWorking || ipc_ == Ipc::kFailed;
  if (!is_settled || is_ending() || route_is_settled_.exchange(true)) return std::nullopt;
  return describe_route();
}

std::string DeviceLink::describe_route() const {
  const bool receives = has_received_by_ipc_ || (peers_ && peers_->works());
  if (ipc_ == Ipc::kWorking || (ipc_ != Ipc::kFailed && receives)) return "ipc";
  return "staged: " + (why_staged_.empty() ? "the IPC handshake has not finished" : why_staged_);
}

}  // namespace shm_tensor
