// Marks the functions that the CUDA kernels call too.
#pragma once

#ifdef __CUDACC__
#define BPS_SHARED __host__ __device__
#else
#define BPS_SHARED
#endif
