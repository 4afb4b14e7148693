// A double of NVIDIA's driver and of cuFile, which runs the real kernels as host code.
//
// It is as unkind as the documentation allows. A stream's work runs only when the host waits for
// something that depends on it. Device memory cannot be touched by the host, and holds rubbish
// when it is new and once it is freed. A call that breaks a documented rule fails, and is counted.
// It checks ordering, plumbing and index arithmetic, and says nothing of PTX, races or speed.
//
// Each device has its own memory, streams and settings, so tests can run side by side.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

enum Code {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    UNSUPPORTED_PTX = 222,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
};

struct Context;

struct Stream {
    Context *context;
    std::deque<std::function<void()>> queue;
    uint64_t queued = 0, done = 0;
};

// The first `count` operations of a stream.
struct Event {
    Context *context;
    Stream *stream = nullptr;
    uint64_t count = 0;
};

struct Allocation {
    size_t size;
    bool freed = false, registered = false;
};

struct Context {
    // Settings and counts, which tests reach through `double_set` and `double_get`.
    std::map<std::string, int64_t> numbers;
    std::map<uint64_t, Allocation> memory;
    // The latest to be freed, which a late kernel finds poisoned. Earlier ones would crash it.
    std::deque<uint64_t> freed;
    Stream legacy{this};

    // Whether `len` bytes at `address` lie in one live allocation.
    bool holds(uint64_t address, size_t len);
    // Runs `work` with the device's memory in reach.
    void open(const std::function<void()> &work);
    // Copies to or from device memory at `address`, with only that in reach.
    void copy(void *to, const void *from, size_t len, uint64_t address);
    // Counts a broken rule, and gives `code`.
    int fault(const char *what, int code);
};

using Guard = std::lock_guard<std::recursive_mutex>;
extern std::recursive_mutex lock;
Context *current();

// With DOUBLE_ON_HOST set, any memory counts as the device's and all work runs at once. PyTorch's
// CPU tensors can then stand in for CUDA ones.
bool on_host();

struct Kernel {
    const char *name;
    size_t argument_size;
    void (*thread)(const void *argument);
};

const Kernel *find_kernel(const std::string &name);
void run_kernel(const Kernel &, const void *argument, unsigned x, unsigned y, unsigned threads);
