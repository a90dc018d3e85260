#pragma once

namespace shm_tensor {

// Runs `action` at the end of the scope.
template <typename Action>
struct Finally {
  Action action;
  // NOLINTNEXTLINE(bugprone-exception-escape): only a broken invariant throws, and must end us.
  ~Finally() { action(); }
};
template <typename Action>
Finally(Action) -> Finally<Action>;

}  // namespace shm_tensor
