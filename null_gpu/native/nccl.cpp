// NCCL, with no peers. A small all-gather finds that every rank sent what this one did; no other call moves data.

#include "no_small_floats.h"

#include <nccl.h>

#include <atomic>
#include <cstdio>
#include <cstring>

#include "null_gpu.h"

struct ncclComm {
  int rank;
  int size;
  std::string json;  // The fields of events.Communicator.
};

namespace null_gpu {
namespace {

constexpr size_t kLargestMirroredShard = 16 << 10;
constexpr int kNoPeer = -1;

std::atomic<int> communicators_asked_for{0};
std::atomic<int> failing_communicator{0};
std::atomic<int64_t> launches{0};
thread_local int group_depth = 0;
thread_local int64_t group_launch = 0;

size_t bytes_of(size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return count * 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return count * 4;
    case ncclFloat16:
    case ncclBfloat16: return count * 2;
    default: return count;
  }
}

std::string as_json(int setting) { return setting == NCCL_CONFIG_UNDEF_INT ? "null" : std::to_string(setting); }

ncclResult_t make_communicator(ncclComm_t* made, int size, int rank, const ncclConfig_t* config) {
  int number = ++communicators_asked_for;
  if (number == failing_communicator) return ncclUnhandledCudaError;
  std::string ctas = config ? as_json(config->minCTAs) + ',' + as_json(config->maxCTAs) : "null,null";
  std::string json = '[' + as_json(number) + ',' + as_json(rank) + ',' + as_json(size) + ',' + ctas + ']';
  *made = new ncclComm{rank, size, json};
  if (is_tracing()) Event("CommunicatorInit").json("communicator", json).write();
  return ncclSuccess;
}

ncclResult_t call(const char* op, size_t bytes, ncclComm_t communicator, cudaStream_t stream, int peer = kNoPeer) {
  if (!is_tracing()) return ncclSuccess;
  Event event("NcclCall");
  event.stream(stream).text("op", op).json("communicator", communicator->json).number("bytes", bytes);
  event.json("peer", peer == kNoPeer ? "null" : std::to_string(peer));
  event.number("launch", group_depth ? group_launch : ++launches).write();
  return ncclSuccess;
}

}  // namespace

extern "C" {

// Makes the creation of one communicator fail. They are counted from 1.
void null_gpu_fail_communicator(int number) { failing_communicator = number; }

const char* ncclGetLastError(ncclComm_t) { return "Cuda failure 2 (out of memory) [injected]"; }

// Communicators.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId, int rank) {
  return make_communicator(made, size, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId, int rank, ncclConfig_t* config) {
  return make_communicator(made, size, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int size, int rank, int, ncclUniqueId*, ncclConfig_t* config) {
  return make_communicator(made, size, rank, config);
}

// torch splits when init_process_group is given a device_id. The size would follow from the absent peers' colours.
ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) {
  fprintf(stderr, "null GPU: a communicator cannot be split. Call init_process_group without device_id.\n");
  return ncclInvalidUsage;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (is_tracing()) Event("CommunicatorDestroy").json("communicator", communicator->json).write();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommRegister(const ncclComm_t, void*, size_t, void**) { return ncclSuccess; }

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t communicator, int* size) {
  *size = communicator->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t communicator, int* rank) {
  *rank = communicator->rank;
  return ncclSuccess;
}

// Calls.

ncclResult_t ncclGroupStart() {
  if (group_depth++ == 0) group_launch = ++launches;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  --group_depth;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t communicator,
                           cudaStream_t stream) {
  return call("all_reduce", bytes_of(count, type), communicator, stream);
}

ncclResult_t ncclReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, int,
                        ncclComm_t communicator, cudaStream_t stream) {
  return call("reduce", bytes_of(count, type), communicator, stream);
}

ncclResult_t ncclBroadcast(const void*, void*, size_t count, ncclDataType_t type, int, ncclComm_t communicator,
                           cudaStream_t stream) {
  return call("broadcast", bytes_of(count, type), communicator, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

ncclResult_t ncclAllGather(const void* shard, void* whole, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
  size_t bytes = bytes_of(count, type);
  if (bytes <= kLargestMirroredShard) {
    char* slots = static_cast<char*>(whole);
    for (int rank = 0; rank < communicator->size; ++rank) memmove(slots + rank * bytes, shard, bytes);
  }
  return call("all_gather", bytes * communicator->size, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t communicator, cudaStream_t stream) {
  return call("reduce_scatter", bytes_of(count, type) * communicator->size, communicator, stream);
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t communicator,
                          cudaStream_t stream) {
  return call("all_to_all", bytes_of(count, type) * communicator->size, communicator, stream);
}

ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return call("send", bytes_of(count, type), communicator, stream, peer);
}

ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return call("recv", bytes_of(count, type), communicator, stream, peer);
}

}  // extern "C"
}  // namespace null_gpu
