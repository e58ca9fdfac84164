// Copies and memsets. Small ones are carried out, so that scalars and messages survive a round trip. Large ones would
// claim RAM, and add to the host's time.

#include <cstring>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr size_t kLargestTransfer = 1 << 20;
constexpr size_t kLargestWithinDevice = 1 << 16;

void copy(void* target, const void* source, size_t bytes, cudaStream_t stream) {
  Place from = place_of(source);
  Place to = place_of(target);
  bool within_device = from == Place::kDevice && to == Place::kDevice;
  if (bytes <= (within_device ? kLargestWithinDevice : kLargestTransfer)) memmove(target, source, bytes);
  if (!is_tracing()) return;
  const char* direction = "to_host";
  if (to == Place::kDevice) direction = within_device ? "within_device" : "to_device";
  bool pageable = from == Place::kPageable || to == Place::kPageable;
  Event("Copy").stream(stream).text("direction", direction).number("bytes", bytes).flag("pageable", pageable).write();
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  copy(target, source, bytes, stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind) {
  copy(target, source, bytes, nullptr);
  trace_sync("stream");
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
  if (bytes <= kLargestWithinDevice) memset(target, value, bytes);
  if (is_tracing()) Event("Memset").stream(stream).number("bytes", bytes).write();
  return cudaSuccess;
}

cudaError_t cudaMemset(void* target, int value, size_t bytes) { return cudaMemsetAsync(target, value, bytes, nullptr); }

}  // extern "C"
}  // namespace null_gpu
