// Include this before cuBLAS's or NCCL's header. They include CUDA's headers for 16-bit and 8-bit floats, which need a
// package that torch does not install, though they use only pointers to these types.
#pragma once

#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

struct __half;
struct __nv_bfloat16;
