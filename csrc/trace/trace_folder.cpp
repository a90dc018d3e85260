#include "trace/trace_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "os/error.h"

namespace shm_tensor::trace {

TraceFolder::TraceFolder(std::string path) : path_(std::move(path)) {
  create();
  seen_ = request_time(O_CREAT);
}

void TraceFolder::create() const {
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path_.find('/', end + 1);
    ::mkdir(path_.substr(0, end).c_str(), 0777);  // A failure shows at the write.
  }
}

std::string TraceFolder::write(const std::string& name, const std::string& text) const {
  const std::string target = path_ + "/" + name;
  const std::string temporary = target + ".tmp";
  std::FILE* file = std::fopen(temporary.c_str(), "we");
  if (file == nullptr && errno == ENOENT) {
    create();
    file = std::fopen(temporary.c_str(), "we");
  }
  if (file == nullptr) throw_errno("write " + target);
  // Unbuffered, or a forked child would write the buffer again when it exits.
  std::setvbuf(file, nullptr, _IONBF, 0);
  const bool is_whole = std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if (std::fclose(file) != 0 || !is_whole || std::rename(temporary.c_str(), target.c_str()) != 0) {
    const int code = errno;
    ::unlink(temporary.c_str());
    throw_errno("write " + target, code);
  }
  return target;
}

// Returns the modification time of `request`. It opens the file, because NFS answers stat() from a
// cache that can be a minute old.
std::optional<std::int64_t> TraceFolder::request_time(int flags, bool touch) const {
  const int fd = ::open((path_ + "/request").c_str(), flags | O_NONBLOCK | O_CLOEXEC, 0666);
  if (fd < 0) return std::nullopt;
  if (touch) ::futimens(fd, nullptr);
  struct stat status{};
  ::fstat(fd, &status);
  ::close(fd);
  return status.st_mtim.tv_sec * std::int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
}

bool TraceFolder::has_request() {
  const auto time = request_time(O_RDONLY);
  return time && std::exchange(seen_, time) != time;
}

void TraceFolder::post_request() { seen_ = request_time(O_CREAT, true); }

}  // namespace shm_tensor::trace
