// cuDNN's graph interface. Every graph is supported, by one engine that has no knobs and needs no workspace.

#include <cudnn.h>

#include <atomic>

#include "null_gpu.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace null_gpu {
namespace {

std::atomic<intptr_t> descriptors_made{0};

int64_t count_of(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t requested) {
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) return name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES ? 0 : 1;
  return type == CUDNN_TYPE_INT64 && requested == 1 ? 1 : 0;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  *descriptor = reinterpret_cast<cudnnBackendDescriptor_t>(++descriptors_made);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t,
                                       cudnnBackendAttributeType_t, int64_t, const void*) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t requested, int64_t* count,
                                       void* values) {
  if (count) *count = count_of(name, type, requested);
  if (!values || requested < 1) return CUDNN_STATUS_SUCCESS;
  if (type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
  if (type == CUDNN_TYPE_INT64) {
    *static_cast<int64_t*>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  trace_library_kernel("cudnnBackendExecute", handle->stream);
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace null_gpu
