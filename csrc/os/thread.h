#pragma once

#include <pthread.h>

#include <csignal>

namespace shm_tensor {

// Names one of our own threads and blocks its signals, so that they interrupt callers' waits.
inline void block_signals_and_name_thread(const char* name) {
  pthread_setname_np(pthread_self(), name);
  sigset_t signals;
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace shm_tensor
