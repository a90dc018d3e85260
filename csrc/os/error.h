#pragma once

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <system_error>

namespace shm_tensor {

// The kind of an error. The values cross the wire in a Verdict, so they must not change.
enum class Fault : std::uint8_t {
  kOther = 1,
  kPeerLost,
  kTimeout,
  kIntegrity,
  kUnavailable,  // This transport cannot work here, but another may.
  kInvalid,      // The caller's mistake.
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& cause, const std::string& remedy = "")
      : std::runtime_error(remedy.empty() ? cause : cause + ". " + remedy),
        fault_(fault),
        cause_size_(cause.size()) {}

  Fault fault() const { return fault_; }
  std::string cause() const { return {what(), cause_size_}; }
  std::string remedy() const { return what()[cause_size_] == 0 ? "" : what() + cause_size_ + 2; }
  // Returns the same error, with `context` before its cause.
  Error after(const std::string& context) const { return {fault_, context + cause(), remedy()}; }

 private:
  Fault fault_;
  std::size_t cause_size_;
};

inline std::string errno_text(int code) { return std::generic_category().message(code); }

[[noreturn]] inline void throw_errno(const std::string& action, int code = errno,
                                     Fault fault = Fault::kOther) {
  if (code == EMFILE || code == ENFILE) {
    throw Error(Fault::kOther, "cannot " + action + ": too many open files",
                "Raise the limit with `ulimit -n`");
  }
  throw Error(fault, "cannot " + action + ": " + errno_text(code));
}

inline std::string bytes_text(std::uint64_t bytes) {
  constexpr std::uint64_t kMiB = 1 << 20;
  if (bytes < kMiB) return std::to_string(bytes) + " bytes";
  return std::to_string((bytes + kMiB - 1) / kMiB) + " MiB";
}

}  // namespace shm_tensor
