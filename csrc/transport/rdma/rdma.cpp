// The RDMA transport, and its handshake, which finds a pair of ports that works.

#include "transport/rdma/rdma.h"

#include <arpa/inet.h>

#include <atomic>
#include <cctype>
#include <cstring>

#include "os/wakeup.h"
#include "transport/control.h"
#include "transport/liveness.h"
#include "transport/rdma/queue_pair.h"

namespace shm_tensor::rdma {
namespace {

// A transport over one reliable connection, by one-sided writes.
//
// Each pool is registered once, with a ring of frames in front of it. Posting a frame writes its
// payload to the same offset of the peer's inbox, and then writes the frame, with an immediate,
// into the peer's ring.
//
// The immediate returns credits: it says how many frames we have read. A sender never has more than
// a ring's worth unread, so a slow receiver never runs out of posted receives.
class RdmaTransport final : public Transport {
 public:
  explicit RdmaTransport(Socket socket) : liveness_(std::move(socket)) {}

  const Socket& control() const { return liveness_.socket(); }

  void create_pools(std::size_t ours, std::size_t theirs) {
    bell_.emplace();
    outbox_ = create_pool(ours);
    inbox_ = create_pool(theirs);
    sent_frames_ = outbox_.region->bytes();
    received_frames_ = inbox_.region->bytes();
  }

  // Creates a queue pair on this port, and discards all state of an earlier try.
  QueuePairInfo open_port(const Choice& choice, const Settings& settings) {
    pair_.emplace(choice, settings, 2 * kRingFrames + kSpareRequests, kRingFrames + kSpareRequests);
    posted_ = delivered_ = arrived_ = read_ = reported_ = 0;
    armed_ = peer_has_read_ = credit_writes_ = 0;
    failure_.reset();
    const std::size_t out_size = outbox_.region->size();
    const std::size_t in_size = inbox_.region->size();
    local_key_ = pair_->register_memory(sent_frames_.get(), out_size, 0, out_size + in_size).lkey;
    const ibv_mr& target = pair_->register_memory(received_frames_.get(), in_size,
                                                  IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
                                                  out_size + in_size);
    for (std::uint32_t i = 0; i < kRingFrames + kSpareRequests; ++i) post_receive();
    return pair_->info(target);
  }

  void connect(const PortInfo& port, const QueuePairInfo& peer, const Deadline& try_deadline) {
    peer_ = peer;
    pair_->connect(port, peer, try_deadline);
  }

  // Destroys the queue pair first: the adapter must stop writing before the memory is freed.
  ~RdmaTransport() override { pair_.reset(); }

  std::size_t chunk_bytes() const override { return 1 << 20; }

  bool post(const Frame& frame, bool urgent) override {
    const std::uint64_t unread = (posted_ - peer_has_read_) & kCountMask;
    if (failure_ || unread >= kRingFrames || posted_ - delivered_ >= kRingFrames) return false;
    const std::size_t slot = posted_++ % kRingFrames * sizeof(Frame);
    std::memcpy(sent_frames_.get() + slot, &frame, sizeof frame);

    ibv_sge frame_bytes{};
    ibv_send_wr announce = make_write(frame_bytes, {slot, sizeof frame});
    // Wake an idle peer when the ring is half full, or it would fill with nobody reading.
    add_immediate(announce, kHasFrame, posted_, urgent || unread >= kRingFrames / 2);
    const Extent payload = frame.payload();
    ibv_sge payload_bytes{};
    ibv_send_wr write = make_write(payload_bytes, {kRingBytes + payload.offset, payload.length});
    write.next = &announce;
    submit(payload.length > 0 ? write : announce);
    return true;
  }

  bool poll(Frame& frame) override {
    if (read_ == arrived_) reap();
    if (read_ == arrived_) return false;
    std::memcpy(&frame, received_frames_.get() + read_++ % kRingFrames * sizeof(Frame),
                sizeof frame);
    return_credits();
    return true;
  }

  std::uint64_t delivered() const override { return delivered_; }

  std::optional<std::string> loss() const override {
    if (auto loss = liveness_.loss()) return loss;
    return failure_;
  }

  void arm(Interest interest) override {
    const auto wanted = static_cast<std::uint32_t>(std::min(interest, Interest::kEverything));
    if (armed_ >= wanted) return;
    armed_ = wanted;
    ibv_req_notify_cq(pair_->cq(), interest == Interest::kUrgentFrames ? 1 : 0);
  }

  void sleep(Clock::duration limit) override {
    pollfd fds[] = {
        {bell_->fd().get(), POLLIN, 0}, {pair_->event_fd(), POLLIN, 0}, liveness_.watch()};
    poll_for(fds, 3, liveness_.limit(limit));
    if (fds[0].revents != 0) bell_->clear();
    if (fds[1].revents != 0) {
      pair_->acknowledge_events();
      armed_ = 0;
    }
    liveness_.note(fds[2]);
  }

  void wake() override { bell_->ring(); }

 private:
  static constexpr std::uint32_t kRingFrames = 256;
  static constexpr std::size_t kRingBytes = std::size_t{kRingFrames} * sizeof(Frame);
  static_assert(kRingBytes % 4096 == 0);
  // Credits get a write of their own only after this many frames, so at most four such writes are
  // ever unread.
  static constexpr std::uint32_t kCreditBatch = kRingFrames / 4;
  static constexpr std::uint32_t kSpareRequests = 8;
  static constexpr std::uint32_t kHasFrame = 1U << 31;
  static constexpr std::uint32_t kCountMask = kHasFrame - 1;
  static constexpr std::uint64_t kCreditsOnly = 0;  // Other requests carry their frame's number.

  // Creates a pool in shared memory. After a fork, copy-on-write would move private pages away from
  // the addresses that the adapter uses.
  static Pool create_pool(std::size_t pool_bytes) {
    Pool pool = Pool::in(Region::create(kRingBytes + pool_bytes + kStagingBytes), kRingBytes);
    pool.region->close_fd();
    return pool;
  }

  ibv_send_wr make_write(ibv_sge& bytes, Extent extent) const {
    bytes = {reinterpret_cast<std::uintptr_t>(sent_frames_.get()) + extent.offset,
             static_cast<std::uint32_t>(extent.length), local_key_};
    ibv_send_wr request{};
    request.opcode = IBV_WR_RDMA_WRITE;
    request.sg_list = &bytes;
    request.num_sge = extent.length > 0 ? 1 : 0;
    request.wr.rdma = {peer_.address + extent.offset, peer_.rkey};
    return request;
  }

  void add_immediate(ibv_send_wr& request, std::uint32_t flags, std::uint64_t id, bool urgent) {
    reported_ = read_;
    request.wr_id = id;
    request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    request.imm_data = htonl(flags | (static_cast<std::uint32_t>(read_) & kCountMask));
    request.send_flags = IBV_SEND_SIGNALED | (urgent ? IBV_SEND_SOLICITED : 0);
  }

  void return_credits() {
    if (failure_ || read_ - reported_ < kCreditBatch || credit_writes_ == kSpareRequests) return;
    ++credit_writes_;
    ibv_sge nothing{};
    ibv_send_wr request = make_write(nothing, {});
    add_immediate(request, 0, kCreditsOnly, false);
    submit(request);
  }

  void submit(ibv_send_wr& request) {
    ibv_send_wr* refused = nullptr;
    if (const int code = ibv_post_send(pair_->qp(), &request, &refused)) fail(errno_text(code));
  }

  void post_receive() {
    ibv_recv_wr request{};
    ibv_recv_wr* refused = nullptr;
    if (const int code = ibv_post_recv(pair_->qp(), &request, &refused)) fail(errno_text(code));
  }

  // Handles completions until a frame has arrived or the queue is empty. Stopping earlier could
  // leave a completion that never causes a wake-up.
  void reap() {
    constexpr int kAtOnce = 32;
    ibv_wc completions[kAtOnce];
    int count = kAtOnce;
    while (count == kAtOnce && read_ == arrived_) {
      count = ibv_poll_cq(pair_->cq(), kAtOnce, completions);
      if (count < 0) fail("the completion queue broke");
      for (int i = 0; i < count; ++i) complete(completions[i]);
    }
  }

  void complete(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS) {
      fail(verbs::ibv().wc_status_str(completion.status));
    } else if ((completion.opcode & IBV_WC_RECV) != 0) {
      const std::uint32_t immediate = ntohl(completion.imm_data);
      peer_has_read_ = immediate & kCountMask;
      if ((immediate & kHasFrame) != 0) ++arrived_;
      post_receive();
      liveness_.note_traffic();
    } else if (completion.wr_id == kCreditsOnly) {
      --credit_writes_;
      return_credits();
    } else {
      delivered_ = completion.wr_id;
    }
  }

  void fail(const std::string& why) {
    if (failure_) return;
    failure_ = "the RDMA connection failed (" + why + "), so its process, host or link is down";
    wake();
  }

  Liveness liveness_;
  std::optional<Doorbell> bell_;
  Buffer sent_frames_;
  Buffer received_frames_;
  std::optional<QueuePair> pair_;
  std::uint32_t local_key_ = 0;
  QueuePairInfo peer_;

  std::uint64_t posted_ = 0;
  std::uint64_t delivered_ = 0;
  std::uint32_t peer_has_read_ = 0;
  std::uint64_t arrived_ = 0;
  std::uint64_t read_ = 0;
  std::uint64_t reported_ = 0;
  std::uint32_t credit_writes_ = 0;
  std::atomic<std::uint32_t> armed_{0};
  std::optional<std::string> failure_;
};

// The time allowed for each pair of ports but the last. It covers one retransmission at NCCL's
// default timeout.
constexpr double kSecondsPerTry = 5;

std::vector<Choice> usable_ports(const Settings& settings, const RdmaHints& hints) {
  std::string gpu = hints.gpu_pci_address;
  for (char& letter : gpu) letter = static_cast<char>(std::tolower(letter));
  const auto position = gpu.empty() ? Position() : read_position("/sys/bus/pci/devices/" + gpu);
  return rank_ports(list_ports(), settings, {position, hints.ip, hints.local_rank});
}

PortList list_for_peer(const std::vector<Choice>& ranked) {
  PortList list;
  for (; list.count < std::min(ranked.size(), list.ports.size()); ++list.count) {
    list.ports[list.count] = ranked[list.count].info();
  }
  return list;
}

// Connects one pair of ports and tests it. Throws on both sides or on neither.
void try_ports(RdmaTransport& transport, const Settings& settings, const Choice& ours,
               const PortInfo& theirs, double seconds, const Deadline& deadline) {
  const Socket& control = transport.control();
  QueuePairInfo info;
  agree(control, deadline, [&] { info = transport.open_port(ours, settings); });
  const QueuePairInfo peer = exchange(control, info, deadline);
  const Deadline try_deadline(std::min(seconds, deadline.seconds_left()));
  agree(control, deadline, [&] { transport.connect(theirs, peer, try_deadline); });
  agree(control, deadline, [&] { probe(transport, deadline, seconds); });
}

}  // namespace
}  // namespace shm_tensor::rdma

namespace shm_tensor {

std::string describe_rdma_port(const RdmaHints& hints) {
  return rdma::usable_ports(rdma::Settings::read(), hints).front().text();
}

RdmaConnection connect_rdma(Socket socket, std::size_t pool_bytes, const RdmaHints& hints,
                            bool leads, const Deadline& deadline) {
  auto transport = std::make_unique<rdma::RdmaTransport>(std::move(socket));
  const Socket& control = transport->control();
  const std::size_t peers_pool = exchange(control, PoolInfo{pool_bytes}, deadline).pool_bytes;
  rdma::Settings settings;
  std::vector<rdma::Choice> ranked;
  agree(control, deadline, [&] {
    settings = rdma::Settings::read();
    ranked = rdma::usable_ports(settings, hints);
    transport->create_pools(pool_bytes, peers_pool);
  });
  const PortList ours = rdma::list_for_peer(ranked);
  const PortList theirs = exchange(control, ours, deadline);

  const std::vector<rdma::PortPair> pairs = rdma::pair_ports(ours, theirs, leads);
  std::string tried;
  std::optional<Error> first_failure;
  for (const rdma::PortPair& pair : pairs) {
    const PortInfo& peer = theirs.ports[pair.theirs];
    const std::string ports = ours.ports[pair.ours].name() + " to " + peer.name();
    try {
      const double seconds = &pair == &pairs.back() ? kProbeSeconds : rdma::kSecondsPerTry;
      rdma::try_ports(*transport, settings, ranked[pair.ours], peer, seconds, deadline);
      return {std::move(transport), ports};
    } catch (const Error& error) {
      if (error.fault() != Fault::kUnavailable) throw;
      if (!first_failure) first_failure = error;
      tried.append(tried.empty() ? "" : ", ").append(ports);
    }
  }
  throw first_failure->after("no pair of ports works (" + tried + "): ");
}

}  // namespace shm_tensor
