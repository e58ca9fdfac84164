// What the parts of the null GPU share.
//
// The library is preloaded under a CUDA 13 build of torch, so its functions hide those of the CUDA runtime, cuBLAS,
// cuDNN and NCCL. It is also the process's libcuda.so.1. A function that it lacks reaches the real library, which
// finds no driver and fails. Every .cpp file in this folder is compiled in.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <string>

namespace null_gpu {

// torch still calls in while the process exits, so tables must outlive the static destructors.
template <typename Table>
Table& never_destroyed() {
  return *new Table;
}

// trace.cpp

bool is_tracing();

// One line of the trace, as JSON. The type and the fields are those of a class in events.py.
// Building one takes time, so callers ask is_tracing() first.
class Event {
 public:
  explicit Event(const char* type);
  Event& number(const char* name, int64_t value);
  Event& flag(const char* name, bool value);
  Event& text(const char* name, const std::string& value);  // The value needs no escapes.
  Event& json(const char* name, const std::string& value);
  Event& stream(cudaStream_t stream);
  void write();

 private:
  std::string line_;
};

// Records that the host waits for the device.
void trace_sync(const char* cause, cudaStream_t stream = nullptr, cudaEvent_t event = nullptr);

// device.cpp

constexpr size_t kDeviceBytes = 85'017'493'504;  // An H100 80GB HBM3.

int device_attribute(CUdevice_attribute attribute);

// Keeps an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// streams.cpp

int64_t stream_number(cudaStream_t stream);
int stream_priority(cudaStream_t stream);

// launches.cpp

// Records a kernel that a library launches for itself, on a grid that is unknown here.
void trace_library_kernel(const char* name, cudaStream_t stream);

// memory.cpp

enum class Place { kPageable, kPinned, kDevice };

Place place_of(const void* pointer);

}  // namespace null_gpu
