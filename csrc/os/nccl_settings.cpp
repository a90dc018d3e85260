#include "os/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "os/error.h"

namespace shm_tensor {
namespace {

std::string trimmed(const std::string& text) {
  constexpr const char* kPadding = " \t\r\n\"'";
  const auto first = text.find_first_not_of(kPadding);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kPadding) - first + 1);
}

bool take_prefix(std::string& text, char prefix) {
  if (text.empty() || text.front() != prefix) return false;
  text.erase(0, 1);
  return true;
}

}  // namespace

std::vector<std::string> NcclSettings::default_files() {
  constexpr const char* kSystemFile = "/etc/nccl.conf";
  const char* named = std::getenv("NCCL_CONF_FILE");
  if (named != nullptr && *named != '\0') return {named, kSystemFile};
  // NCCL takes the home folder from the user database, and not from HOME.
  passwd entry{};
  passwd* user = nullptr;
  std::vector<char> strings(16 << 10);
  ::getpwuid_r(::getuid(), &entry, strings.data(), strings.size(), &user);
  if (user == nullptr) return {kSystemFile};
  return {std::string(user->pw_dir) + "/.nccl.conf", kSystemFile};
}

NcclSettings::NcclSettings(const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    std::ifstream stream(file);
    for (std::string line; std::getline(stream, line);) {
      const std::size_t equals = line.find('=');
      if (equals == std::string::npos) continue;
      lines_.try_emplace(line.substr(0, equals), Line{line.substr(equals + 1), file});
    }
  }
}

std::string NcclSettings::text(const char* name) const {
  if (const char* value = std::getenv(name)) return trimmed(value);
  const auto line = lines_.find(name);
  return line == lines_.end() ? "" : trimmed(line->second.value);
}

std::optional<int> NcclSettings::number(const char* name, int lowest, int highest) const {
  const std::string value = text(name);
  if (value.empty()) return std::nullopt;
  char* end = nullptr;
  const long number = std::strtol(value.c_str(), &end, 0);
  if (end == value.c_str()) throw Error(Fault::kUnavailable, describe(name) + " is not a number");
  if (number < lowest || number > highest) {
    throw Error(Fault::kUnavailable, describe(name) + " is not from " + std::to_string(lowest) +
                                         " to " + std::to_string(highest));
  }
  return static_cast<int>(number);
}

std::string NcclSettings::describe(const char* name) const {
  const bool is_from_file = std::getenv(name) == nullptr && lines_.count(name) > 0;
  return name + ("=" + text(name)) + (is_from_file ? " in " + lines_.at(name).file : "");
}

NameFilter::NameFilter(std::string list) {
  exclude_ = take_prefix(list, '^');
  exact_ = take_prefix(list, '=');
  for (std::size_t at = 0; at < list.size();) {
    const std::size_t comma = std::min(list.find(',', at), list.size());
    const std::string entry = trimmed(list.substr(at, comma - at));
    const std::size_t colon = entry.find(':');
    // A rail and a plane may follow the port.
    const std::string rest = colon == std::string::npos ? "" : entry.substr(colon + 1);
    if (!entry.empty())
      entries_.push_back({entry.substr(0, colon), rest.substr(0, rest.find(':'))});
    at = comma + 1;
  }
}

bool NameFilter::admits(const std::string& name, int port) const {
  if (entries_.empty()) return true;
  return exclude_ != std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
           return (exact_ ? name == entry.name : name.rfind(entry.name, 0) == 0) &&
                  (entry.port.empty() || port == 0 || entry.port == std::to_string(port));
         });
}

}  // namespace shm_tensor
