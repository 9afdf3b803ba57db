/* What kernels.cu uses of CUDA, for a CPU's C++ compiler. stand_in_threads.cpp plays the threads.
 */
struct dim3 {
    unsigned x, y, z;
};
extern dim3 threadIdx, blockIdx, gridDim;

int __syncthreads_count(int is_true);
/* Waits for the warp, and gives what each of its lanes brought. */
const unsigned *meet_warp(unsigned value);
float float_of_half(unsigned short bits);
unsigned short nearest_half(float value);

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() __syncthreads_count(0)
#define __syncwarp() meet_warp(0)
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define __float2int_rn (int)__builtin_rintf
#define __popc __builtin_popcount
#define __expf __builtin_expf
#define logf __builtin_logf
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define copysignf __builtin_copysignf

int __dp4a(int a, int b, int sum);
int min(int a, int b);
int max(int a, int b);
float __shfl_xor_sync(unsigned lanes, float value, int span);
unsigned __ballot_sync(unsigned lanes, int is_true);
