// Device and pinned memory. Both are mappings that no kernel touches, so they cost next to no RAM.
//
// cudaMalloc and the allocator's expandable segments draw on one budget, which all eight devices share.

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr size_t kGranularity = 2 << 20;

struct Range {
  size_t bytes;
  Place place;
};

std::mutex& memory_mutex = never_destroyed<std::mutex>();
auto& ranges = never_destroyed<std::map<uintptr_t, Range>>();  // By their first address.
size_t used_bytes = 0;
size_t others_bytes = 0;
bool may_overflow = false;

void add_range(const void* start, size_t bytes, Place place) {
  std::lock_guard lock(memory_mutex);
  ranges[reinterpret_cast<uintptr_t>(start)] = {bytes, place};
}

// Returns the range's size, or 0 if none starts there.
size_t remove_range(const void* start) {
  std::lock_guard lock(memory_mutex);
  auto removed = ranges.extract(reinterpret_cast<uintptr_t>(start));
  return removed ? removed.mapped().bytes : 0;
}

void* map_range(size_t bytes, Place place) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  madvise(start, bytes, MADV_NOHUGEPAGE);  // Otherwise writing one scalar would claim 2 MiB.
  add_range(start, bytes, place);
  return start;
}

size_t unmap_range(void* start) {
  size_t bytes = remove_range(start);
  if (bytes) munmap(start, bytes);
  return bytes;
}

size_t free_bytes() { return kDeviceBytes - std::min(kDeviceBytes, used_bytes + others_bytes); }

bool claim(size_t bytes) {
  std::lock_guard lock(memory_mutex);
  if (bytes > free_bytes() && !may_overflow) return false;
  used_bytes += bytes;
  return true;
}

void release(size_t bytes) {
  std::lock_guard lock(memory_mutex);
  used_bytes -= bytes;
}

void trace_allocation(size_t bytes, Place place) {
  if (is_tracing()) Event("Allocation").number("bytes", bytes).flag("pinned", place == Place::kPinned).write();
}

}  // namespace

Place place_of(const void* pointer) {
  auto address = reinterpret_cast<uintptr_t>(pointer);
  std::lock_guard lock(memory_mutex);
  auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return Place::kPageable;
  const auto& [start, range] = *std::prev(next);
  return address < start + range.bytes ? range.place : Place::kPageable;
}

extern "C" {

// `others` is taken by what is not torch's allocator: the context, and NCCL's buffers.
void null_gpu_set_memory(size_t others, bool never_out_of_memory) {
  std::lock_guard lock(memory_mutex);
  others_bytes = others;
  may_overflow = never_out_of_memory;
}

// The runtime.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(memory_mutex);
  *free = free_bytes();
  *total = kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (!claim(bytes)) return fail(cudaErrorMemoryAllocation);
  *pointer = map_range(bytes, Place::kDevice);
  if (!*pointer) {
    release(bytes);
    return fail(cudaErrorMemoryAllocation);
  }
  trace_allocation(bytes, Place::kDevice);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  release(unmap_range(pointer));
  trace_sync("free");
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  *pointer = map_range(std::max<size_t>(bytes, 1), Place::kPinned);
  if (!*pointer) return fail(cudaErrorMemoryAllocation);
  trace_allocation(bytes, Place::kPinned);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  unmap_range(pointer);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  add_range(pointer, bytes, Place::kPinned);
  trace_allocation(bytes, Place::kPinned);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  return remove_range(pointer) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  switch (place_of(pointer)) {
    case Place::kPageable: attributes->type = cudaMemoryTypeUnregistered; break;
    case Place::kPinned: attributes->type = cudaMemoryTypeHost; break;
    case Place::kDevice: attributes->type = cudaMemoryTypeDevice; break;
  }
  return cudaGetDevice(&attributes->device);
}

// The driver.

// Triton asks this of every pointer that it passes to a kernel, and so refuses a CPU tensor.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  if (place_of(reinterpret_cast<void*>(pointer)) == Place::kPageable) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *bytes = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  *pointer = reinterpret_cast<CUdeviceptr>(map_range(bytes, Place::kDevice));
  return *pointer ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t) {
  unmap_range(reinterpret_cast<void*>(pointer));
  return CUDA_SUCCESS;
}

// A handle is its own size.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  if (!claim(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes;
  trace_allocation(bytes, Place::kDevice);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  release(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) {
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t bytes) {
  madvise(reinterpret_cast<void*>(pointer), bytes, MADV_DONTNEED);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

}  // extern "C"
}  // namespace null_gpu
