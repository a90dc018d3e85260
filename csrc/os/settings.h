#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shm_tensor {

// NCCL's settings, from the environment and then from its configuration files.
class NcclSettings {
 public:
  // NCCL_CONF_FILE or else ~/.nccl.conf, and /etc/nccl.conf.
  static std::vector<std::string> default_files();

  // The first line that sets a name counts.
  explicit NcclSettings(const std::vector<std::string>& files = default_files());

  // The value, without the spaces and quotes that Dockerfiles and job scripts leave on it.
  std::string text(const char* name) const;
  // The number that the value begins with. Throws kUnavailable if that is not in the range.
  std::optional<int> number(const char* name, int lowest, int highest) const;
  // NAME=value, and the file that says so.
  std::string describe(const char* name) const;

 private:
  struct Line {
    std::string value;
    std::string file;
  };

  std::map<std::string, Line> lines_;
};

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
