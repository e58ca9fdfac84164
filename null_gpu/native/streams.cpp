// Streams and events. All work is complete as soon as it is queued.

#include <algorithm>
#include <atomic>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kLowestPriority = 0;
constexpr int kHighestPriority = -5;
constexpr float kMillisecondsBetweenEvents = 1;

struct Stream {
  int64_t number;
  int priority;
};

std::atomic<int64_t> streams_made{0};
std::atomic<intptr_t> events_made{0};

const Stream& stream_behind(cudaStream_t handle) {
  static const Stream default_stream{0, kLowestPriority};
  if (!handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread) return default_stream;
  return *reinterpret_cast<Stream*>(handle);
}

void trace_event_use(const char* type, cudaStream_t stream, cudaEvent_t event) {
  if (is_tracing()) Event(type).stream(stream).number("event", reinterpret_cast<intptr_t>(event)).write();
}

}  // namespace

int64_t stream_number(cudaStream_t stream) { return stream_behind(stream).number; }

int stream_priority(cudaStream_t stream) { return stream_behind(stream).priority; }

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = kLowestPriority;
  *highest = kHighestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  auto* made = new Stream{++streams_made, std::clamp(priority, kHighestPriority, kLowestPriority)};
  *stream = reinterpret_cast<cudaStream_t>(made);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, kLowestPriority);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_priority(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  trace_event_use("StreamWait", stream, event);
  return cudaSuccess;
}

// An event's handle is its number.
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(++events_made);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  trace_event_use("EventRecord", stream, event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = kMillisecondsBetweenEvents;
  return cudaSuccess;
}

// The host's waits.

cudaError_t cudaDeviceSynchronize() {
  trace_sync("device");
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  trace_sync("stream", stream);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  trace_sync("event", nullptr, event);
  return cudaSuccess;
}

// No stream is ever captured into a graph.

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

}  // extern "C"
}  // namespace null_gpu
