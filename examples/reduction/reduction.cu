// Adds up n floats. `block`, `each` and `shuffle` are macros, from job.toml.

template <int threads> __global__ void reduce(float *total, const float *x, int n) {
    __shared__ float partial[threads];
    float sum = 0.0f;
#pragma unroll each
    for (int step = 0; step < each; step++) {
        const int at = (blockIdx.x * each + step) * threads + threadIdx.x;
        if (at < n) sum += x[at];
    }

    // Halve in shared memory, down to one warp if shuffles are to do the rest.
    partial[threadIdx.x] = sum;
    for (int half = threads / 2; half >= (shuffle ? 32 : 1); half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) partial[threadIdx.x] = sum += partial[threadIdx.x + half];
    }
    if (shuffle && threadIdx.x < 32)
        for (int half = 16; half > 0; half /= 2) sum += __shfl_down_sync(0xffffffff, sum, half);
    if (threadIdx.x == 0) atomicAdd(total, sum);
}
