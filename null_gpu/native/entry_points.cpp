// Finds a driver function by its name. torch looks up many at once and calls few, so one that this library lacks is
// replaced by a stand-in, which fails when it is called and says which function it stands for.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <mutex>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr size_t kStandIns = 128;

std::mutex& missing_mutex = never_destroyed<std::mutex>();
auto& missing_names = never_destroyed<std::array<std::string, kStandIns>>();

template <size_t kIndex>
CUresult stand_in() {
  fprintf(stderr, "null GPU: %s was called. Add it to null_gpu/native.\n", missing_names[kIndex].c_str());
  return CUDA_ERROR_NOT_SUPPORTED;
}

template <size_t... kIndices>
constexpr auto all_stand_ins(std::index_sequence<kIndices...>) {
  return std::array{&stand_in<kIndices>...};
}

// Null when all are taken.
void* stand_in_for(const char* name) {
  static constexpr auto stand_ins = all_stand_ins(std::make_index_sequence<kStandIns>());
  std::lock_guard lock(missing_mutex);
  auto slot = std::find_if(missing_names.begin(), missing_names.end(),
                           [&](const std::string& taken) { return taken.empty() || taken == name; });
  if (slot == missing_names.end()) return nullptr;
  *slot = name;
  return reinterpret_cast<void*>(stand_ins[slot - missing_names.begin()]);
}

}  // namespace

extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                        cudaDriverEntryPointQueryResult* status) {
  static void* const this_library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(this_library, name);
  if (!*function) *function = stand_in_for(name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

}  // namespace null_gpu
