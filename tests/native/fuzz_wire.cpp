// Feeds arbitrary bytes to everything that parses what a peer sends. Run it with `make fuzz`.

#include "scripted_peer.h"
#include "transport/rdma/ports.h"
#include "wire/batch.h"
#include "wire/device.h"

namespace shm_tensor::testing {
namespace {

template <typename Record>
Record filled(const std::uint8_t* data, std::size_t size) {
  std::uint8_t bytes[sizeof(Record)]{};
  std::memcpy(bytes, data, std::min(size, sizeof bytes));
  return decode<Record>(bytes, sizeof bytes);
}

// Through a whole channel, so that what the parser lets pass is also acted on.
void receive_frames(std::uint8_t mode, const std::uint8_t* data, std::size_t size) {
  std::deque<Frame> script(size / sizeof(Frame));
  for (Frame& frame : script) {
    std::memcpy(&frame, data, sizeof frame);
    data += sizeof frame;
  }
  const End end(std::make_unique<ScriptedPeer>(std::move(script)),
                {0, 1, (mode & 1) != 0 ? 0 : kMiB}, (mode & 2) != 0);
  Bytes out(128);
  std::vector<std::shared_ptr<Receive>> held;
  for (int i = 0; i < 8; ++i) {
    held.push_back(receiving(i % 2, i < 2 && (mode & 4) != 0 ? &out : nullptr));
    if (failure_of([&] { end->run(held.back(), Deadline(5)); }).fault() == Fault::kTimeout) {
      std::abort();  // The peer is dead, so no receive may wait.
    }
    if (held.back()->arrival.payload) bytes_of(*held.back());
  }
}

void parse(std::uint8_t mode, const std::uint8_t* data, std::size_t size) {
  switch (mode % 18) {
    case 8:
      filled<Greeting>(data, size).proves({});
      break;
    case 9:
      filled<Verdict>(data, size).reason.str();
      break;
    case 10:
      filled<PoolInfo>(data, size);
      break;
    case 11:
      filled<QueuePairInfo>(data, size);
      break;
    case 12:
      filled<Ticket>(data, size);
      break;
    case 13:
      filled<DeviceOffer>(data, size);
      break;
    case 14:
      filled<DeviceAnswer>(data, size).refusal.str();
      break;
    case 15:
      for (const Extent& payload : filled<Batch>(data, size).payloads(kMiB)) {
        if (!payload.within(0, kMiB)) std::abort();
      }
      break;
    case 16:
      rdma::pair_ports(filled<PortList>(data, size), filled<PortList>(data, size), true);
      break;
    case 17:
      filled<CloseNotice>(data, size);
      break;
    default:
      receive_frames(mode, data, size);
  }
}

}  // namespace
}  // namespace shm_tensor::testing

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shm_tensor::testing;
  if (size > 0) failure_of([&] { parse(data[0], data + 1, size - 1); });
  return 0;
}
