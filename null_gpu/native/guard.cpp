// Ends the process before it takes the machine's memory.
//
// A size that is read from the device is garbage, and a host tensor of that size claims real RAM. The guard is a
// native thread, since the code that fills such a tensor may hold Python's lock.

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <thread>

namespace {

constexpr int kExitCode = 9;
constexpr std::chrono::milliseconds kPeriod{100};

std::atomic<size_t> limit_bytes{0};
pid_t guarded_process = 0;  // A forked child has to start a thread of its own.

size_t resident_bytes() {
  size_t mapped_pages = 0;
  size_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

void watch() {
  while (resident_bytes() < limit_bytes) std::this_thread::sleep_for(kPeriod);
  fprintf(stderr,
          "null GPU: the process holds over %zu MiB of RAM. Look for a size that was read from the device, or raise "
          "--resident-gib.\n",
          limit_bytes >> 20);
  _exit(kExitCode);
}

}  // namespace

extern "C" void null_gpu_guard_memory(size_t bytes) {
  limit_bytes = bytes;
  if (guarded_process == getpid()) return;
  guarded_process = getpid();
  std::thread(watch).detach();
}
