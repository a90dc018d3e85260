#include "sharing.h"

#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>
#include <thread>

namespace stand_in {
namespace {

constexpr int kTableEntries = 1 << 20;

struct QueuedRecord {
  SharedState* state;
  std::uint64_t number;
  Mark mark;
};

std::list<QueuedRecord>& queued_records() {
  static auto* const records = new std::list<QueuedRecord>;
  return *records;
}

void run_wanted_records() {
  std::vector<Mark> wanted;
  queued_records().remove_if([&](const QueuedRecord& record) {
    if (record.number <= record.state->wanted) wanted.push_back(record.mark);
    return record.mark.is_passed();
  });
  for (const Mark& mark : wanted) mark.try_to_pass();
}

}  // namespace

struct Shared::Table {
  sem_t doorbell;
  std::atomic<bool> is_rung;
  SharedState states[kTableEntries];
};

std::byte* map_descriptor(int pid, int fd, std::size_t size) {
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  const int opened = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* const bytes = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, opened, 0);
  if (opened >= 0) ::close(opened);
  return bytes == MAP_FAILED ? nullptr : static_cast<std::byte*>(bytes);
}

Shared::Table& Shared::table_of(int pid, int fd) {
  static auto* const tables = new std::map<int, Table*>;
  Table*& table = (*tables)[pid];
  if (table == nullptr) table = reinterpret_cast<Table*>(map_descriptor(pid, fd, sizeof(Table)));
  return *table;
}

void Shared::serve_other_processes(Table& table) {
  while (true) {
    ::sem_wait(&table.doorbell);
    table.is_rung = false;
    const Lock lock = lock_all();
    run_wanted_records();
  }
}

Shared::Shared(const Process& exporter) : is_imported(false) {
  static int count = 0;
  static const int fd = [] {
    const int made = ::memfd_create("stand-in table", MFD_CLOEXEC);
    if (::ftruncate(made, sizeof(Table)) != 0) violation("ftruncate", "no memory");
    Table& table = table_of(::getpid(), made);
    ::sem_init(&table.doorbell, 1, 0);
#ifdef STAND_IN_IS_PRELOADED
    std::thread(serve_other_processes, std::ref(table)).detach();
#endif
    return made;
  }();
  if (count == kTableEntries) violation("export", "too many");
  handle = {&exporter, ::getpid(), fd, count++};
  table_ = &table_of(handle.pid, fd);
  state_ = &table_->states[handle.index];
}

bool Shared::can_import(const Handle& exported, const Process& importer) {
  if (exported.pid == ::getpid()) return exported.process != &importer;
  const std::string table =
      "/proc/" + std::to_string(exported.pid) + "/fd/" + std::to_string(exported.table_fd);
  return ::access(table.c_str(), R_OK) == 0;
}

Shared::Shared(const Handle& exported)
    : handle(exported),
      is_imported(true),
      table_(&table_of(handle.pid, handle.table_fd)),
      state_(&table_->states[handle.index]) {
  state_->importer_pid = ::getpid();
  ++state_->importers;
}

Shared::~Shared() {
  if (is_imported) --state_->importers;
}

bool Shared::is_open_elsewhere() const {
  const std::string program = "/proc/" + std::to_string(state_->importer_pid) + "/exe";
  return state_->importers > 0 && ::access(program.c_str(), F_OK) == 0;
}

void Shared::record(Stream& stream) const {
  const std::uint64_t number = ++state_->recorded;
  stream.push([state = state_, number] {
    state->reached = std::max(state->reached.load(), number);
    return true;
  });
  // An importer records only to free those who wait for an earlier record.
  queued_records().push_back({state_, is_imported ? 0 : number, stream.last});
}

bool Shared::try_to_reach(std::uint64_t number) const {
  if (state_->reached >= number) return true;
  state_->wanted = std::max(state_->wanted.load(), number);
  run_wanted_records();
  if (handle.pid != ::getpid() && !table_->is_rung.exchange(true)) ::sem_post(&table_->doorbell);
  return state_->reached >= number;
}

}  // namespace stand_in
