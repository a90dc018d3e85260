#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

namespace shm_tensor {

// A variable's value without the spaces and quotes that Dockerfiles and job scripts leave on it.
std::string read_setting(const char* variable);
// Empty if the variable is not set. Anything but a whole number in the range throws kInvalid.
std::optional<int> read_number_setting(const char* variable, int lowest, int highest);

// A list as in NCCL_IB_HCA and NCCL_SOCKET_IFNAME: `name[:port]` prefixes between commas. A leading
// `^` excludes them, and a `=` before the first name asks for whole names.
class NameFilter {
 public:
  explicit NameFilter(std::string list);
  bool admits(const std::string& name, int port = 0) const;

 private:
  struct Entry {
    std::string name;
    std::string port;
  };

  std::vector<Entry> entries_;
  bool exclude_ = false;
  bool exact_ = false;
};

// An address of this host on an interface that NCCL_SOCKET_IFNAME admits: `preferred` if that is
// one, and else the likeliest to reach other hosts.
std::string choose_local_ip(const std::string& preferred);

}  // namespace shm_tensor
