// Kernels: their names, and their launches, which are checked and recorded but not run.

#include <cxxabi.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "null_gpu.h"

namespace null_gpu {
namespace {

// No kernel is loaded, so what each would report of itself is made up.
constexpr int kRegistersPerThread = 32;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kArchitecture = 90;
constexpr size_t kLongestName = 600;

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

struct Name {
  const char* symbol = "unknown";
  std::string readable;  // Made on first use: torch registers tens of thousands.
};

thread_local Launch pushed_launch;
std::mutex& names_mutex = never_destroyed<std::mutex>();
auto& names = never_destroyed<std::unordered_map<const void*, Name>>();

void register_name(const void* function, const char* symbol) {
  std::lock_guard lock(names_mutex);
  names[function] = Name{symbol, ""};
}

std::string name_of(const void* function) {
  std::lock_guard lock(names_mutex);
  Name& name = names[function];
  if (name.readable.empty()) {
    char* demangled = strncmp(name.symbol, "_Z", 2) ? nullptr : abi::__cxa_demangle(name.symbol, {}, {}, {});
    name.readable = std::string(demangled ? demangled : name.symbol).substr(0, kLongestName);
    free(demangled);
  }
  return name.readable;
}

std::string as_json(dim3 size) {
  return '[' + std::to_string(size.x) + ',' + std::to_string(size.y) + ',' + std::to_string(size.z) + ']';
}

bool within(size_t size, CUdevice_attribute limit) {
  return size >= 1 && size <= static_cast<size_t>(device_attribute(limit));
}

bool is_valid(const Launch& launch) {
  const auto& [grid, block, shared_bytes, stream] = launch;
  return within(grid.x, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X) && within(grid.y, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y) &&
         within(grid.z, CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z) && within(block.z, CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z) &&
         within(size_t{block.x} * block.y * block.z, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK) &&
         (shared_bytes == 0 || within(shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN));
}

// False for a launch that an H100 would refuse.
bool accept(const void* function, const Launch& launch) {
  if (!is_valid(launch)) {
    fprintf(stderr, "null GPU: invalid launch of %s: grid %s, block %s, %zu bytes of shared memory\n",
            name_of(function).c_str(), as_json(launch.grid).c_str(), as_json(launch.block).c_str(),
            launch.shared_bytes);
    return false;
  }
  if (is_tracing()) {
    Event("Kernel").stream(launch.stream).text("name", name_of(function)).json("grid", as_json(launch.grid)).write();
  }
  return true;
}

}  // namespace

void trace_library_kernel(const char* name, cudaStream_t stream) {
  if (is_tracing()) Event("Kernel").stream(stream).text("name", name).json("grid", "null").write();
}

extern "C" {

// What nvcc's generated code calls, at load time and for `kernel<<<...>>>`.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaUnregisterFatBinary(void**) {}

void __cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int) {}

void __cudaRegisterFunction(void**, const char* function, char*, const char* symbol, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  register_name(function, symbol);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_launch.grid;
  *block = pushed_launch.block;
  *shared_bytes = pushed_launch.shared_bytes;
  *stream = pushed_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

// The runtime.

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  return accept(function, {grid, block, shared_bytes, stream}) ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
  attributes->numRegs = kRegistersPerThread;
  attributes->ptxVersion = kArchitecture;
  attributes->binaryVersion = kArchitecture;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  *blocks = kBlocksPerMultiprocessor;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = kBlocksPerMultiprocessor;
  return cudaSuccess;
}

// The driver, which Triton, Inductor and torch's run-time compiled kernels use.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  static char handle;
  *module = reinterpret_cast<CUmodule>(&handle);
  if (is_tracing()) Event("ModuleLoad").write();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* symbol) {
  char* kept = strdup(symbol);
  register_name(kept, kept);
  *function = reinterpret_cast<CUfunction>(kept);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
      break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = kRegistersPerThread; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
  Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return accept(function, launch) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                        extra);
}

// Only a kernel reads a TMA descriptor.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace null_gpu
