#pragma once

#include <functional>
#include <memory>

// A thread that finishes operations while no caller is in their channel: it releases sent tensors
// and delivers received ones.
//
// That can need the GIL, which a progress thread must never wait for. The janitor polls, and its
// thread runs only while there is a task.
namespace shm_tensor {

// Says whether a task is due.
using Condition = std::function<bool()>;

namespace janitor {

struct Task {
  Condition is_due;
  std::weak_ptr<void> lifetime;    // The task is dropped once this has expired.
  std::function<Condition()> run;  // Returns the condition for running it again, or null.
  bool is_urgent = false;
};

void watch(Task task);
bool is_this_thread();
// Stops the thread from running tasks, so that the interpreter may shut down.
void retire();

}  // namespace janitor
}  // namespace shm_tensor
