#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shm_tensor::trace {

// The folder that all ranks write their records into. Any call can block on its file system.
class TraceFolder {
 public:
  // Creates the folder and its file `request`, and ignores a failure.
  explicit TraceFolder(std::string path);

  const std::string& path() const { return path_; }

  // Replaces a file atomically. Returns its path, or throws.
  std::string write(const std::string& name, const std::string& text) const;

  // Whether the file `request` has been touched since the last call.
  bool has_request();
  // Touches `request`, which makes the other ranks write their records.
  void post_request();

 private:
  void create() const;
  std::optional<std::int64_t> request_time(int flags, bool touch = false) const;

  std::string path_;
  std::optional<std::int64_t> seen_;
};

}  // namespace shm_tensor::trace
