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
  // Returns NCCL_CONF_FILE or else ~/.nccl.conf, and then /etc/nccl.conf.
  static std::vector<std::string> default_files();

  // Reads the files. If several lines set a name, the first wins.
  explicit NcclSettings(const std::vector<std::string>& files = default_files());

  // Returns the value, without the spaces and quotes that Dockerfiles and job scripts leave on it.
  std::string text(const char* name) const;
  // Returns the number that the value begins with. Throws kUnavailable if it is out of range.
  std::optional<int> number(const char* name, int lowest, int highest) const;
  // Returns "NAME=value" for a message, with the file's name if the value came from one.
  std::string describe(const char* name) const;

 private:
  struct Line {
    std::string value;
    std::string file;
  };

  std::map<std::string, Line> lines_;
};

// Matches names against a list in the syntax of NCCL_IB_HCA and NCCL_SOCKET_IFNAME.
//
// The list has `name[:port]` prefixes between commas. A leading `^` excludes them, and a `=` before
// the first name asks for whole names.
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

}  // namespace shm_tensor
