// Shardmill's kernels. After a change, `make ptx` writes kernels.ptx again.
//
// Threads never cooperate, so the tests can run this file as host code, one thread after another.
// Each argument has a twin in gpu/src/kernels.rs.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Addresses that come as integers are all in global memory, which saves a check at each access.
template <typename T> static __device__ inline T *at(u64 address) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal((void *)address));
#endif
    return (T *)address;
}

#define EACH(index, count)                                                   \
    for (u32 index = blockIdx.x * blockDim.x + threadIdx.x; index < (count); \
         index += gridDim.x * blockDim.x)

// Strided copies.

struct alignas(16) Wide {
    u64 low, high;
};

// `count` units of `unit` bytes, along four axes of which the first varies fastest.
struct Copy {
    u64 from, to, from_step[4], to_step[4];
    u32 len[4], unit, count;
};

struct Copies {
    Copy each[16];
};

extern "C" __global__ void copy_strided(const __grid_constant__ Copies copies) {
    const Copy &copy = copies.each[blockIdx.y];
    EACH(index, copy.count) {
        u64 from = copy.from, to = copy.to;
        for (u32 axis = 0, rest = index; rest > 0; axis++) {
            u32 place = rest % copy.len[axis];
            rest /= copy.len[axis];
            from += place * copy.from_step[axis];
            to += place * copy.to_step[axis];
        }
        switch (copy.unit) {
        case 16: *at<Wide>(to) = *at<Wide>(from); break;
        case 8: *at<u64>(to) = *at<u64>(from); break;
        case 4: *at<u32>(to) = *at<u32>(from); break;
        case 2: *at<u16>(to) = *at<u16>(from); break;
        default: *at<u8>(to) = *at<u8>(from);
        }
    }
}

// From narrow ids to a batch.

// The cells from `start` to the next span's. Without `inputs` they are padding, and without
// `targets` they have no loss.
struct Span {
    u64 inputs, targets;
    u32 start, position, segment, width;
};

// Positions and segments are left out where their address is 0.
struct Expansion {
    u64 spans, input_ids, targets, position_ids, segment_ids;
    i64 pad, no_loss;
    u32 span_count, cells;
};

// Ids have no alignment: they may be three bytes wide, and lie anywhere in a frame.
static __device__ inline u64 little_endian(u64 address, u32 bytes) {
    u64 value = 0;
    for (u32 byte = 0; byte < bytes; byte++) value |= (u64)at<u8>(address)[byte] << (8 * byte);
    return value;
}

extern "C" __global__ void expand(const Expansion job) {
    const Span *spans = at<Span>(job.spans);
    EACH(cell, job.cells) {
        u32 first = 0, end = job.span_count;
        while (end - first > 1) {
            u32 middle = first + (end - first) / 2;
            if (spans[middle].start <= cell) first = middle;
            else end = middle;
        }
        const Span span = spans[first];
        u32 offset = cell - span.start;
        u64 skip = (u64)offset * span.width;
        at<i64>(job.input_ids)[cell] =
            span.inputs ? (i64)little_endian(span.inputs + skip, span.width) : job.pad;
        at<i64>(job.targets)[cell] =
            span.targets ? (i64)little_endian(span.targets + skip, span.width) : job.no_loss;
        if (job.position_ids) at<i64>(job.position_ids)[cell] = span.position + offset;
        if (job.segment_ids) at<u32>(job.segment_ids)[cell] = span.segment;
    }
}

// XXH3, for inputs of more than 240 bytes.
//
// The hash adds up each block of 1,024 bytes in eight lanes, and scrambles the lanes between blocks.
// A block's sums do not depend on earlier ones, so `hash_blocks` makes them all at once, and
// `hash_finish` has only a sixteenth of the bytes to go through in order.

// `sums` has room for 8 words a block, and `digest` for the low and the high half of XXH3-128.
// The low half is also XXH3-64.
struct Input {
    u64 data, len, seed, sums, digest;
};

struct Inputs {
    Input each[64];
};

static __device__ const u64 SECRET[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
};

static const u64 PRIME32_1 = 0x9e3779b1, PRIME64_1 = 0x9e3779b185ebca87,
                 PRIME64_2 = 0xc2b2ae3d27d4eb4f;

static __device__ inline u64 secret_word(u32 word, u64 seed) {
    return word % 2 ? SECRET[word] - seed : SECRET[word] + seed;
}

// Eight bytes of the seeded secret, from an offset that is not a multiple of 8.
static __device__ inline u64 secret_at(u32 byte, u64 seed) {
    u32 word = byte / 8, shift = byte % 8 * 8;
    return secret_word(word, seed) >> shift | secret_word(word + 1, seed) << (64 - shift);
}

static __device__ inline u64 word_at(u64 address) {
    return address % 8 ? little_endian(address, 8) : *at<u64>(address);
}

// What a stripe of 64 bytes adds to a lane.
static __device__ inline u64 stripe_term(u64 stripe, u32 lane, u64 secret) {
    u64 keyed = word_at(stripe + 8 * lane) ^ secret;
    return word_at(stripe + 8 * (lane ^ 1)) + (keyed & 0xffffffff) * (keyed >> 32);
}

extern "C" __global__ void hash_blocks(const __grid_constant__ Inputs inputs) {
    const Input &input = inputs.each[blockIdx.y];
    // The last 1 to 64 bytes belong to the final stripe, which has its own secret.
    u32 stripes = (input.len - 1) / 64, blocks = stripes / 16 + 1;
    EACH(index, 8 * blocks) {
        u32 block = index / 8, lane = index % 8;
        u64 sum = 0;
        for (u32 stripe = 0; stripe < 16 && 16 * block + stripe < stripes; stripe++) {
            u64 data = input.data + 1024 * (u64)block + 64 * stripe;
            sum += stripe_term(data, lane, secret_word(stripe + lane, input.seed));
        }
        if (block == blocks - 1) {
            u64 data = input.data + input.len - 64;
            sum += stripe_term(data, lane, secret_at(121 + 8 * lane, input.seed));
        }
        at<u64>(input.sums)[index] = sum;
    }
}

static __device__ inline u64 merge(const u64 *lanes, u64 hash, u32 secret, u64 seed) {
#pragma unroll
    for (u32 lane = 0; lane < 8; lane += 2) {
        u64 left = lanes[lane] ^ secret_at(secret + 8 * lane, seed);
        u64 right = lanes[lane + 1] ^ secret_at(secret + 8 * lane + 8, seed);
        hash += left * right ^ __umul64hi(left, right);
    }
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    return hash ^ hash >> 32;
}

extern "C" __global__ void hash_finish(const __grid_constant__ Inputs inputs) {
    const Input &input = inputs.each[blockIdx.y];
    const u64 *sums = at<u64>(input.sums);
    u64 lanes[8] = {0xc2b2ae3d,         PRIME64_1,  PRIME64_2,          0x165667b19e3779f9,
                    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME32_1};
    u32 whole_blocks = (input.len - 1) / 1024;
#pragma unroll 4
    for (u32 block = 0; block < whole_blocks; block++, sums += 8) {
#pragma unroll
        for (u32 lane = 0; lane < 8; lane++) {
            u64 sum = lanes[lane] + sums[lane];
            lanes[lane] = (sum ^ sum >> 47 ^ secret_word(16 + lane, input.seed)) * PRIME32_1;
        }
    }
#pragma unroll
    for (u32 lane = 0; lane < 8; lane++) lanes[lane] += sums[lane];
    at<u64>(input.digest)[0] = merge(lanes, input.len * PRIME64_1, 11, input.seed);
    at<u64>(input.digest)[1] = merge(lanes, ~(input.len * PRIME64_2), 117, input.seed);
}
