// The driver's functions, as cuda.h declares and describes them.
//
// Settings: "fail NAME" fails that call once it has succeeded so many times less one, "drop NAME"
// makes that wait do nothing, and "skip KERNEL" makes that kernel do nothing. "capturing"
// says that a graph is being captured on the default stream.
// Counts: "calls NAME", "faults", "device bytes", "pinned bytes", and "host waits" for the calls
// that can block a thread of the user's until the device has caught up.

#include "double.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

static const int DEVICES = 256, RELAXED = 2, POISON = 0xdb;
static const size_t PAGE = sysconf(_SC_PAGESIZE);

std::recursive_mutex lock;
// Never destroyed, as threads may call during exit.
static Context *const contexts = new Context[DEVICES];
static auto &pinned = *new std::map<char *, std::pair<size_t, Context *>>;
static auto &streams = *new std::set<Stream *>;
static auto &events = *new std::set<Event *>;
static pid_t process;
static thread_local Context *stack[16];
static thread_local int depth, capture_mode;

Context *current() { return depth > 0 && process == getpid() ? stack[depth - 1] : nullptr; }

bool on_host() {
    static const bool set = getenv("DOUBLE_ON_HOST");
    return set;
}

bool Context::holds(uint64_t address, size_t len) {
    auto next = memory.upper_bound(address);
    if (on_host() || next == memory.begin()) return on_host();
    auto &[start, allocation] = *--next;
    return !allocation.freed && address + len <= start + allocation.size;
}

// An allocation ends as near as it can to a page that is never in reach.
static void protect(uint64_t start, size_t size, int access) {
    if (!on_host()) mprotect((void *)(start / PAGE * PAGE), start % PAGE + size, access);
}

void Context::open(const std::function<void()> &work) {
    for (auto &[start, allocation] : memory) protect(start, allocation.size, PROT_READ | PROT_WRITE);
    work();
    for (auto &[start, allocation] : memory) protect(start, allocation.size, PROT_NONE);
}

void Context::copy(void *to, const void *from, size_t len, uint64_t address) {
    protect(address, len, PROT_READ | PROT_WRITE);
    memcpy(to, from, len);
    protect(address, len, PROT_NONE);
}

int Context::fault(const char *what, int code) {
    fprintf(stderr, "the CUDA double: %s\n", what);
    numbers["faults"]++;
    return code;
}

// Only the ends of a large block, which keeps the tests quick. The rest is zeros.
static void poison(uint64_t start, size_t size) {
    size_t end = std::min<size_t>(size, 256 << 10);
    protect(start, size, PROT_READ | PROT_WRITE);
    memset((char *)start, POISON, end);
    memset((char *)start + size - end, POISON, end);
    protect(start, size, PROT_NONE);
}

static void run_to(Stream *stream, uint64_t count) {
    while (stream && stream->done < count) {
        auto work = std::move(stream->queue.front());
        stream->queue.pop_front();
        work();
        stream->done++;
    }
}

static void finish(Stream *stream, uint64_t count) {
    if (stream && stream->done < count) stream->context->open([&] { run_to(stream, count); });
}

static int enqueue(Stream *stream, std::function<void()> work) {
    stream->queue.push_back(std::move(work));
    stream->queued++;
    if (on_host()) finish(stream, stream->queued);
    return SUCCESS;
}

static bool is_pinned(const void *address, size_t len) {
    auto next = pinned.upper_bound((char *)address);
    if (next == pinned.begin()) return false;
    --next;
    return (char *)address + len <= next->first + next->second.first;
}

static bool is_due(Context &context, const std::string &name) {
    int64_t calls = ++context.numbers["calls " + name], from = context.numbers["fail " + name];
    return from > 0 && calls >= from;
}

static bool in_background() {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return strncmp(name, "shardmill-", 10) == 0;
}

static void count_wait(Context &context) { context.numbers["host waits"] += !in_background(); }

// A free may synchronize the device, or may not. So it runs no queued work here, which would hide
// an early free, and it still counts as a wait. Meanwhile no other thread could launch a kernel.
static void count_free(Context &context) {
    count_wait(context);
    if (in_background()) context.fault("a free in the background could stall the device", 0);
    if (context.numbers["capturing"]) context.fault("a free could spoil a graph's capture", 0);
}

#define ENTER                                                                            \
    Guard guard(lock);                                                                   \
    if (!current()) return INVALID_CONTEXT;                                              \
    Context &context = *current();                                                       \
    [[maybe_unused]] bool dropped = context.numbers[std::string("drop ") + __func__];    \
    if (capture_mode != RELAXED)                                                         \
        return context.fault("this call could spoil a graph's capture", INVALID_VALUE);  \
    if (is_due(context, __func__)) return OUT_OF_MEMORY

#define CHECK_STREAM                                                         \
    if (!stream && context.numbers["capturing"])                             \
        return context.fault("this call would be captured", INVALID_VALUE);  \
    if (!stream) stream = &context.legacy;                                   \
    else if (!streams.count(stream) || stream->context != &context)          \
    return context.fault("no stream of this context", INVALID_HANDLE)

#define CHECK_EVENT                                          \
    if (!events.count(event) || event->context != &context) \
    return context.fault("no event of this context", INVALID_HANDLE)

extern "C" {

int cuInit(unsigned flags) {
    if (!process) process = getpid();
    return flags ? INVALID_VALUE : process == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : code == INVALID_DEVICE  ? "CUDA_ERROR_INVALID_DEVICE"
            : code == UNSUPPORTED_PTX ? "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"
                                      : nullptr;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return !process ? NOT_INITIALIZED : ordinal >= 0 && ordinal < DEVICES ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int len, int device) {
    snprintf(name, len, "Double %d", device);
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    *context = &contexts[device];
    return SUCCESS;
}

int cuCtxPushCurrent_v2(Context *context) {
    if (depth == 16 || context < contexts || context >= contexts + DEVICES) return INVALID_CONTEXT;
    stack[depth++] = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(Context **context) {
    if (depth == 0) return INVALID_CONTEXT;
    *context = stack[--depth];
    return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    std::swap(*mode, capture_mode);
    return SUCCESS;
}

int cuModuleLoadData(std::string **module, const char *ptx) {
    ENTER;
    // As a driver of CUDA 12.0 would.
    const char *version = strstr(ptx, "\n.version ");
    if (!version || strncmp(version + 10, "8.0", 3) > 0) return UNSUPPORTED_PTX;
    *module = new std::string(ptx);
    return SUCCESS;
}

// The PTX must have the kernel too, with an argument of the size that the host's compiler gives it.
int cuModuleGetFunction(const Kernel **kernel, std::string *module, const char *name) {
    ENTER;
    if (!(*kernel = find_kernel(name))) return NOT_FOUND;
    auto argument = std::string(name) + "_param_0[" + std::to_string((*kernel)->argument_size) + "]";
    return module->find(argument) == std::string::npos ? NOT_FOUND : SUCCESS;
}

int cuLaunchKernel(const Kernel *kernel, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared, Stream *stream,
                   void **arguments, void **extra) {
    ENTER;
    CHECK_STREAM;
    if (!x || !y || y > 65535 || z != 1 || !threads || threads > 1024 || block_y * block_z != 1 ||
        shared || extra || kernel->argument_size > 4096)
        return context.fault("a launch is out of range", INVALID_VALUE);
    if (context.numbers[std::string("skip ") + kernel->name]) return SUCCESS;
    std::vector<uint64_t> argument(kernel->argument_size / 8);
    memcpy(argument.data(), arguments[0], kernel->argument_size);
    return enqueue(stream, [=] { run_kernel(*kernel, argument.data(), x, y, threads); });
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    ENTER;
    if (!size) return context.fault("an empty allocation", INVALID_VALUE);
    size_t aligned = (size + 255) / 256 * 256, pages = (size + PAGE - 1) / PAGE * PAGE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *map = (char *)mmap(nullptr, pages + 2 * PAGE, PROT_NONE, flags, -1, 0);
    if (map == MAP_FAILED) return OUT_OF_MEMORY;
    if (on_host()) mprotect(map + PAGE, pages, PROT_READ | PROT_WRITE);
    *address = (uint64_t)map + PAGE + pages - aligned;
    poison(*address, size);
    context.memory[*address] = {size};
    context.numbers["device bytes"] += size;
    return SUCCESS;
}

int cuMemFree_v2(uint64_t address) {
    ENTER;
    count_free(context);
    auto found = context.memory.find(address);
    if (found == context.memory.end() || found->second.freed || found->second.registered)
        return context.fault("this memory cannot be freed", INVALID_VALUE);
    size_t size = found->second.size;
    madvise((void *)(address / PAGE * PAGE), address % PAGE + size, MADV_DONTNEED);
    poison(address, size);
    found->second.freed = true;
    context.freed.push_back(address);
    if (context.freed.size() > 16) {
        context.memory.erase(context.freed.front());
        context.freed.pop_front();
    }
    context.numbers["device bytes"] -= size;
    return SUCCESS;
}

int cuMemHostRegister_v2(char *address, size_t size, unsigned flags) {
    ENTER;
    if (!size || flags > 1) return context.fault("wrong arguments to pin memory", INVALID_VALUE);
    if (is_pinned(address, 1)) return context.fault("pinned twice", ALREADY_REGISTERED);
    pinned[address] = {size, &context};
    context.numbers["pinned bytes"] += size;
    return SUCCESS;
}

int cuMemHostUnregister(char *address) {
    ENTER;
    count_free(context);
    auto found = pinned.find(address);
    if (found == pinned.end()) return context.fault("this memory is not pinned", NOT_REGISTERED);
    found->second.second->numbers["pinned bytes"] -= found->second.first;
    pinned.erase(found);
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const char *from, size_t len, Stream *stream) {
    ENTER;
    CHECK_STREAM;
    if (!context.holds(to, len)) return context.fault("an upload is out of range", INVALID_VALUE);
    if (!is_pinned(from, len)) return context.fault("an upload is not from pinned memory", INVALID_VALUE);
    return enqueue(stream, [=, &context] {
        if (is_pinned(from, len) && context.holds(to, len)) memcpy((void *)to, from, len);
        else context.fault("an upload's memory was freed before it ran", 0);
    });
}

// A copy to pageable memory "might" be synchronous, so here it is not.
int cuMemcpyDtoHAsync_v2(char *to, uint64_t from, size_t len, Stream *stream) {
    ENTER;
    CHECK_STREAM;
    if (!context.holds(from, len)) return context.fault("a download is out of range", INVALID_VALUE);
    bool was_pinned = is_pinned(to, len);
    if (!was_pinned) count_wait(context);
    // Without its wait, such a copy would land in memory that has been freed since.
    if (!was_pinned && context.numbers["drop cuStreamSynchronize"]) return SUCCESS;
    return enqueue(stream, [=, &context] {
        if (is_pinned(to, len) == was_pinned && context.holds(from, len)) memcpy(to, (void *)from, len);
        else context.fault("a download's memory was freed before it ran", 0);
    });
}

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int) {
    ENTER;
    if (flags != 1) return context.fault("a stream would wait for the default one", INVALID_VALUE);
    streams.insert(*stream = new Stream{&context});
    return SUCCESS;
}

// Its work stays, since events may stand for it.
int cuStreamDestroy_v2(Stream *stream) {
    ENTER;
    return streams.erase(stream) ? SUCCESS : context.fault("no such stream", INVALID_HANDLE);
}

int cuStreamSynchronize(Stream *stream) {
    ENTER;
    CHECK_STREAM;
    count_wait(context);
    if (!dropped) finish(stream, stream->queued);
    return SUCCESS;
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    ENTER;
    *status = !stream && context.numbers["capturing"];
    return SUCCESS;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER;
    CHECK_STREAM;
    CHECK_EVENT;
    if (flags) return INVALID_VALUE;
    return dropped ? SUCCESS : enqueue(stream, [now = *event] { run_to(now.stream, now.count); });
}

int cuEventCreate(Event **event, unsigned flags) {
    ENTER;
    if (flags > 3) return INVALID_VALUE;
    events.insert(*event = new Event{&context});
    return SUCCESS;
}

int cuEventDestroy_v2(Event *event) {
    ENTER;
    CHECK_EVENT;
    events.erase(event);
    delete event;
    return SUCCESS;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER;
    CHECK_STREAM;
    CHECK_EVENT;
    *event = {&context, stream, stream->queued};
    return SUCCESS;
}

int cuEventQuery(Event *event) {
    ENTER;
    CHECK_EVENT;
    return event->stream && event->stream->done < event->count ? NOT_READY : SUCCESS;
}

int cuEventSynchronize(Event *event) {
    ENTER;
    CHECK_EVENT;
    count_wait(context);
    if (!dropped) finish(event->stream, event->count);
    return SUCCESS;
}

// For tests.

void double_set(int device, const char *name, int64_t value) {
    Guard guard(lock);
    contexts[device].numbers[name] = value;
}

int64_t double_get(int device, const char *name) {
    Guard guard(lock);
    return contexts[device].numbers[name];
}

// Whether this thread has no context and the default capture mode, as it began.
bool double_thread_is_clean() { return depth == 0 && capture_mode == 0; }

// Queues a write, as a user's kernel would make it.
void double_write(int device, Stream *stream, uint64_t to, const char *from, size_t len) {
    Guard guard(lock);
    enqueue(stream ? stream : &contexts[device].legacy,
            [to, data = std::string(from, len)] { memcpy((void *)to, data.data(), data.size()); });
}

// Reads what is there now, whatever is queued.
void double_peek(int device, char *to, uint64_t from, size_t len) {
    Guard guard(lock);
    contexts[device].copy(to, (void *)from, len, from);
}

// Runs all that is queued on a stream.
void double_finish(int device, Stream *stream) {
    Guard guard(lock);
    if (!stream) stream = &contexts[device].legacy;
    finish(stream, stream->queued);
}
}
