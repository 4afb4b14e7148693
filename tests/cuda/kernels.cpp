// The real kernels, compiled for the host.

#include "double.h"

#define __global__
#define __device__
#define __grid_constant__

static struct {
    unsigned x, y;
} blockIdx, blockDim, threadIdx, gridDim;

static inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }

#include "../../gpu/kernels/kernels.cu"

#define KERNEL(name, Argument) \
    { #name, sizeof(Argument), [](const void *argument) { name(*(const Argument *)argument); } }

static const Kernel KERNELS[] = {
    KERNEL(copy_strided, Copies),
    KERNEL(expand, Expansion),
    KERNEL(hash_blocks, Inputs),
    KERNEL(hash_finish, Inputs),
};

const Kernel *find_kernel(const std::string &name) {
    for (const Kernel &kernel : KERNELS)
        if (name == kernel.name) return &kernel;
    return nullptr;
}

// Backwards, since a kernel may rely on no order.
void run_kernel(const Kernel &kernel, const void *argument, unsigned x, unsigned y, unsigned threads) {
    gridDim = {x, y};
    blockDim = {threads, 1};
    for (blockIdx.y = y; blockIdx.y-- > 0;)
        for (blockIdx.x = x; blockIdx.x-- > 0;)
            for (threadIdx.x = threads; threadIdx.x-- > 0;) kernel.thread(argument);
}
