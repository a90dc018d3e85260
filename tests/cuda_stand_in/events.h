#pragma once

#include <memory>

#include "sharing.h"

// Each function returns CUDA's code.
namespace stand_in {

struct Event {
  Context* context;
  std::shared_ptr<Shared> shared;  // Only between processes.
  Mark mark;
  bool is_captured = false;
};

int create_event(Call& call, void* result, unsigned flags);
int destroy_event(Call& call, void* handle);
int record_event(Call& call, void* handle, void* stream);
int wait_for_event(Call& call, void* stream, void* handle);
// Answers first and runs the work afterwards, so that nothing is ready when it is first asked.
int query_event(Call& call, void* handle);
int export_event(Call& call, void* result, void* handle);
int import_event(Call& call, void* result, const void* exported);

}  // namespace stand_in
