// cuBLAS and cuBLASLt. Each product is recorded with its shape, and none is refused.

#include "no_small_floats.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <dlfcn.h>

#include "null_gpu.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
};

namespace null_gpu {
namespace {

constexpr size_t kAlignment = 16;  // What the fastest tensor-core kernels need of addresses and rows.

struct Type {
  const char* name;  // torch's.
  size_t bytes;
};

Type describe(cudaDataType type) {
  switch (type) {
    case CUDA_R_64F: return {"float64", 8};
    case CUDA_R_32F: return {"float32", 4};
    case CUDA_R_16F: return {"float16", 2};
    case CUDA_R_16BF: return {"bfloat16", 2};
    case CUDA_R_8F_E4M3: return {"float8_e4m3fn", 1};
    case CUDA_R_8F_E5M2: return {"float8_e5m2", 1};
    case CUDA_R_32I: return {"int32", 4};
    case CUDA_R_8I: return {"int8", 1};
    default: return {"unknown", 1};
  }
}

struct Matrix {
  const void* data;
  cudaDataType type;
  int64_t leading_dimension;

  bool is_aligned() const {
    return reinterpret_cast<uintptr_t>(data) % kAlignment == 0 &&
           leading_dimension * describe(type).bytes % kAlignment == 0;
  }
};

struct Shape {
  cublasOperation_t operation_a, operation_b;
  int64_t m, n, k, batch;
};

cublasStatus_t gemm(cudaStream_t stream, const Shape& shape, Matrix a, Matrix b, Matrix c, bool accumulates) {
  if (!is_tracing()) return CUBLAS_STATUS_SUCCESS;
  Event event("Gemm");
  event.stream(stream).number("m", shape.m).number("n", shape.n).number("k", shape.k).number("batch", shape.batch);
  event.flag("transpose_a", shape.operation_a != CUBLAS_OP_N).flag("transpose_b", shape.operation_b != CUBLAS_OP_N);
  event.text("input_dtype", describe(a.type).name).text("output_dtype", describe(c.type).name);
  event.flag("accumulates", accumulates).flag("aligned", a.is_aligned() && b.is_aligned() && c.is_aligned());
  event.write();
  return CUBLAS_STATUS_SUCCESS;
}

// Alpha and beta have the type that the product is computed in.
bool is_nonzero(const void* scalar, cublasComputeType_t compute) {
  switch (compute) {
    case CUBLAS_COMPUTE_64F: return *static_cast<const double*>(scalar) != 0;
    case CUBLAS_COMPUTE_16F: return *static_cast<const uint16_t*>(scalar) != 0;
    case CUBLAS_COMPUTE_32I: return *static_cast<const int32_t*>(scalar) != 0;
    default: return *static_cast<const float*>(scalar) != 0;
  }
}

cublasStatus_t vector_kernel(const char* name, cublasHandle_t handle) {
  trace_library_kernel(name, handle->stream);
  return CUBLAS_STATUS_SUCCESS;
}

// cuBLASLt's descriptors need no device, so the real library keeps them.
template <typename Function>
Function* from_cublas_lt(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcublasLt.so.13", RTLD_NOW | RTLD_NOLOAD), name));
}

template <typename Value>
Value attribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name) {
  static auto* get = from_cublas_lt<decltype(cublasLtMatrixLayoutGetAttribute)>("cublasLtMatrixLayoutGetAttribute");
  Value value{};
  size_t written;
  get(layout, name, &value, sizeof value, &written);
  return value;
}

template <typename Value>
Value attribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t name) {
  static auto* get = from_cublas_lt<decltype(cublasLtMatmulDescGetAttribute)>("cublasLtMatmulDescGetAttribute");
  Value value{};
  size_t written;
  get(product, name, &value, sizeof value, &written);
  return value;
}

Matrix matrix(const void* data, cublasLtMatrixLayout_t layout) {
  return {data, attribute<cudaDataType>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE),
          attribute<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD)};
}

}  // namespace

extern "C" {

// Handles.

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetSmCountTarget(cublasHandle_t, int) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math_mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* mode) {
  *mode = handle->math_mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  handle->pointer_mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  *mode = handle->pointer_mode;
  return CUBLAS_STATUS_SUCCESS;
}

// Matrix products.

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void*, const void* a, cudaDataType a_type, int lda,
                                          long long, const void* b, cudaDataType b_type, int ldb, long long,
                                          const void* beta, void* c, cudaDataType c_type, int ldc, long long, int batch,
                                          cublasComputeType_t compute, cublasGemmAlgo_t) {
  return gemm(handle->stream, {op_a, op_b, m, n, k, batch}, {a, a_type, lda}, {b, b_type, ldb}, {c, c_type, ldc},
              is_nonzero(beta, compute));
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void*, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t compute, cublasGemmAlgo_t) {
  return gemm(handle->stream, {op_a, op_b, m, n, k, 1}, {a, a_type, lda}, {b, b_type, ldb}, {c, c_type, ldc},
              is_nonzero(beta, compute));
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                         int n, int k, const float*, const float* a, int lda, long long, const float* b,
                                         int ldb, long long, const float* beta, float* c, int ldc, long long,
                                         int batch) {
  return gemm(handle->stream, {op_a, op_b, m, n, k, batch}, {a, CUDA_R_32F, lda}, {b, CUDA_R_32F, ldb},
              {c, CUDA_R_32F, ldc}, *beta != 0);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const float* alpha, const float* a, int lda, const float* b, int ldb, const float* beta,
                           float* c, int ldc) {
  return cublasSgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                         int n, int k, const double*, const double* a, int lda, long long,
                                         const double* b, int ldb, long long, const double* beta, double* c, int ldc,
                                         long long, int batch) {
  return gemm(handle->stream, {op_a, op_b, m, n, k, batch}, {a, CUDA_R_64F, lda}, {b, CUDA_R_64F, ldb},
              {c, CUDA_R_64F, ldc}, *beta != 0);
}

cublasStatus_t cublasDgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const double* alpha, const double* a, int lda, const double* b, int ldb, const double* beta,
                           double* c, int ldc) {
  return cublasDgemmStridedBatched(handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1);
}

// Products with a vector.

cublasStatus_t cublasSdot(cublasHandle_t handle, int, const float*, int, const float*, int, float*) {
  return vector_kernel("cublasSdot", handle);
}

cublasStatus_t cublasDdot(cublasHandle_t handle, int, const double*, int, const double*, int, double*) {
  return vector_kernel("cublasDdot", handle);
}

cublasStatus_t cublasDotEx(cublasHandle_t handle, int, const void*, cudaDataType, int, const void*, cudaDataType, int,
                           void*, cudaDataType, cudaDataType) {
  return vector_kernel("cublasDotEx", handle);
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t, int, int, const float*, const float*, int,
                           const float*, int, const float*, float*, int) {
  return vector_kernel("cublasSgemv", handle);
}

cublasStatus_t cublasDgemv(cublasHandle_t handle, cublasOperation_t, int, int, const double*, const double*, int,
                           const double*, int, const double*, double*, int) {
  return vector_kernel("cublasDgemv", handle);
}

// cuBLASLt.

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  static char context;
  *handle = reinterpret_cast<cublasLtHandle_t>(&context);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void*, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void*, cublasLtMatrixLayout_t, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t*, void*, size_t,
                              cudaStream_t stream) {
  if (!is_tracing()) return CUBLAS_STATUS_SUCCESS;
  Shape shape;
  shape.operation_a = attribute<cublasOperation_t>(product, CUBLASLT_MATMUL_DESC_TRANSA);
  shape.operation_b = attribute<cublasOperation_t>(product, CUBLASLT_MATMUL_DESC_TRANSB);
  shape.m = attribute<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
  shape.n = attribute<int64_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_COLS);
  shape.k = attribute<int64_t>(
      a_layout, shape.operation_a == CUBLAS_OP_N ? CUBLASLT_MATRIX_LAYOUT_COLS : CUBLASLT_MATRIX_LAYOUT_ROWS);
  shape.batch = attribute<int32_t>(d_layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
  auto compute = attribute<cublasComputeType_t>(product, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
  return gemm(stream, shape, matrix(a, a_layout), matrix(b, b_layout), matrix(d, d_layout),
              beta && is_nonzero(beta, compute));
}

}  // extern "C"
}  // namespace null_gpu
