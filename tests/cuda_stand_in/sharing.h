#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "process.h"

// What two processes both see of an exported event or allocation.
namespace stand_in {

struct SharedState {
  std::atomic<std::uint64_t> recorded;  // An event's records are numbered from 1.
  std::atomic<std::uint64_t> reached;
  std::atomic<std::uint64_t> wanted;
  std::atomic<int> importers;
  std::atomic<int> importer_pid;
};

// Fills the start of CUDA's 64 bytes.
struct Handle {
  const Process* process;
  int pid;
  int table_fd;
  int index;
  int memory_fd;
  int gpu;
  std::size_t size;
};

class Shared {
 public:
  // Exports a new one.
  explicit Shared(const Process& exporter);
  // Imports one, until this is destroyed.
  explicit Shared(const Handle& exported);
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared();

  static bool can_import(const Handle& exported, const Process& importer);

  SharedState* operator->() const { return state_; }
  // Whether a process that is still alive has imported it.
  bool is_open_elsewhere() const;
  void record(Stream& stream) const;
  // Has the recording process run its queue up to that record. True if it has got there.
  bool try_to_reach(std::uint64_t number) const;

  Handle handle{};
  const bool is_imported;

 private:
  struct Table;
  static Table& table_of(int pid, int fd);
  static void serve_other_processes(Table& table);

  Table* table_ = nullptr;
  SharedState* state_ = nullptr;
};

// Maps a descriptor of any process. Null if that has ended.
std::byte* map_descriptor(int pid, int fd, std::size_t size);

}  // namespace stand_in
