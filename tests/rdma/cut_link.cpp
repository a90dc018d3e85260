// One side of a stream between two guests, whose link the receiver cuts.
// They start on a network that leads nowhere. Exits with 0 if every message came once and in order,
// and then the peer was reported lost.

#include <cstdlib>
#include <fstream>

#include "pair.h"

using namespace shm_tensor;
using namespace shm_tensor::testing;

namespace {

constexpr int kBeforeCut = 20;
constexpr std::size_t kSize = 300'000;

// The guests have no store, so the port crosses in a file that both can see.
End connect_guests(bool receives, const std::string& port_file) {
  if (receives) {
    Listener listener(ServerSocket::on_ip("192.0.2.1"));
    std::ofstream(port_file) << listener.address().port << '\n';
    return answer(listener, {});
  }
  std::uint16_t port = 0;
  for (const Deadline deadline = patiently(); port == 0 && !deadline.expired(); sleep_ms(200)) {
    std::ifstream(port_file) >> port;
  }
  return call({"192.0.2.1", port}, {});
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw Error(Fault::kInvalid, "usage: cut_link receiver|sender PORT_FILE");
  ::setenv("TEST_TRANSPORT", "rdma", 1);
  const bool receives = std::string(arguments[1]) == "receiver";
  if (const std::string first = describe_rdma_port({}); first.rfind("nowhere:", 0) != 0) {
    throw Error(Fault::kOther, "the first port to try is " + first);
  }
  const End end = connect_guests(receives, arguments[2]);
  int done = 0;
  const Error error = failure_of([&] {
    for (;; ++done) {
      if (!receives) {
        end.send(pattern(kSize, done));
      } else if (!same(end.recv(), pattern(kSize, done))) {
        throw Error(Fault::kIntegrity, "a message was lost, repeated or damaged");
      }
      if (receives && done == kBeforeCut &&
          // NOLINTNEXTLINE(bugprone-command-processor): a constant, inside the guest.
          std::system("tc qdisc add dev eth0 root netem loss 100%") != 0) {
        throw Error(Fault::kOther, "tc could not cut the link");
      }
    }
  });
  std::printf("after %d messages: %s\n", done, error.what());
  return error.fault() == Fault::kPeerLost && done >= kBeforeCut ? 0 : 1;
} catch (const std::exception& error) {
  std::printf("%s\n", error.what());
  return 1;
}
