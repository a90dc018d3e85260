#include "os/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <memory>
#include <tuple>

#include "os/error.h"
#include "os/nccl_settings.h"

namespace shm_tensor {
namespace {

// Returns an IP address as text. Empty for any other kind of address, and for a link-local one,
// which another host could not use.
std::string numeric_ip(const sockaddr* address) {
  if (address == nullptr) return "";
  const bool v6 = address->sa_family == AF_INET6;
  if (!v6 && address->sa_family != AF_INET) return "";
  if (v6 && IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr)) {
    return "";
  }
  char text[NI_MAXHOST]{};
  ::getnameinfo(address, v6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in), text, sizeof text,
                nullptr, 0, NI_NUMERICHOST);
  return text;
}

}  // namespace

std::string choose_local_ip(const std::string& preferred) {
  const NcclSettings nccl;
  const std::string list = nccl.text("NCCL_SOCKET_IFNAME");
  const NameFilter allowed(list);
  const NameFilter routable("^docker,virbr,br-,cni,flannel");
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_errno("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);

  std::string best;
  std::tuple<bool, bool, bool, bool> best_score;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string ip = numeric_ip(entry->ifa_addr);
    if (ip.empty() || (entry->ifa_flags & IFF_UP) == 0 || !allowed.admits(entry->ifa_name))
      continue;
    const std::tuple score{(entry->ifa_flags & IFF_LOOPBACK) == 0, ip == preferred,
                           routable.admits(entry->ifa_name), entry->ifa_addr->sa_family == AF_INET};
    if (best.empty() || score > best_score) std::tie(best, best_score) = std::tie(ip, score);
  }
  if (best.empty()) {
    throw Error(Fault::kUnavailable,
                "no network interface with an address is up" +
                    (list.empty() ? "" : " in " + nccl.describe("NCCL_SOCKET_IFNAME")));
  }
  return best;
}

}  // namespace shm_tensor
