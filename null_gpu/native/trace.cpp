// Writes the trace.

#include <atomic>
#include <cstdio>
#include <mutex>

#include "null_gpu.h"

namespace null_gpu {
namespace {

std::atomic<FILE*> trace_file{nullptr};
std::mutex& trace_mutex = never_destroyed<std::mutex>();

}  // namespace

bool is_tracing() { return trace_file != nullptr; }

Event::Event(const char* type) : line_(std::string("{\"type\":\"") + type + '"') {}

Event& Event::json(const char* name, const std::string& value) {
  line_.append(",\"").append(name).append("\":").append(value);
  return *this;
}

Event& Event::number(const char* name, int64_t value) { return json(name, std::to_string(value)); }

Event& Event::flag(const char* name, bool value) { return json(name, value ? "true" : "false"); }

Event& Event::text(const char* name, const std::string& value) { return json(name, '"' + value + '"'); }

Event& Event::stream(cudaStream_t stream) {
  return json("stream",
              '[' + std::to_string(stream_number(stream)) + ',' + std::to_string(stream_priority(stream)) + ']');
}

void Event::write() {
  std::lock_guard lock(trace_mutex);
  if (FILE* file = trace_file) fprintf(file, "%s}\n", line_.c_str());
}

void trace_sync(const char* cause, cudaStream_t stream, cudaEvent_t event) {
  if (!is_tracing()) return;
  Event("Sync").text("cause", cause).stream(stream).number("event", reinterpret_cast<intptr_t>(event)).write();
}

extern "C" {

// False if a trace is already running, or the file cannot be written.
bool null_gpu_start_trace(const char* path) {
  std::lock_guard lock(trace_mutex);
  if (trace_file) return false;
  trace_file = fopen(path, "we");
  return trace_file != nullptr;
}

void null_gpu_stop_trace() {
  std::lock_guard lock(trace_mutex);
  if (FILE* file = trace_file.exchange(nullptr)) fclose(file);
}

void null_gpu_trace_text(const char* type, const char* json_text) {
  if (is_tracing()) Event(type).json("text", json_text).write();
}

}  // extern "C"
}  // namespace null_gpu
