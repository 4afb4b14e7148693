// cuFile's functions, as cufile.h declares and describes them.
//
// Settings: "direct" makes the device's filesystem one that has GPUDirect Storage, and
// "compatible" keeps the compatibility mode on. "stall" holds reads for as long as it is set, and
// "garble" spoils what they bring. Counts: "direct reads", "compatible reads" and "stalled".

#include "double.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

struct Status {
    int code, cuda;
};

struct Description {
    int type;
    union {
        int fd;
        void *handle;
    };
    void *operations;
};

struct Properties {
    unsigned major, minor;
    size_t poll_threshold, most_direct;
    unsigned status_flags, control_flags, more[6];
};

static bool opened, compatible = true;

static bool is_compatible() { return compatible || current()->numbers["compatible"]; }
static bool is_direct() { return current()->numbers["direct"] || on_host(); }

#define OPENED                        \
    Guard guard(lock);                \
    if (!opened) return {5001, 0};    \
    if (!current()) return {5011, INVALID_CONTEXT}

extern "C" {

Status cuFileSetParameterBool(int parameter, bool value) {
    if (opened) return {5026, 0};
    if (parameter == 1) compatible = value;
    return {};
}

Status cuFileGetParameterBool(int parameter, bool *value) {
    *value = parameter == 1 && compatible;
    return {};
}

Status cuFileDriverOpen() {
    opened = true;
    return {};
}

Status cuFileDriverGetProperties(Properties *properties) {
    OPENED;
    *properties = {2, 17, 4, 16384, 0, unsigned(is_compatible()) << 1, {}};
    return {};
}

Status cuFileHandleRegister(int **handle, Description *description) {
    OPENED;
    if (description->type != 1 || description->operations) return {5022, 0};
    if (!(fcntl(description->fd, F_GETFL) & O_DIRECT)) return {5019, 0};
    if (!is_direct() && !is_compatible()) return {5008, 0};
    *handle = new int(description->fd);
    return {};
}

void cuFileHandleDeregister(int *handle) { delete handle; }

Status cuFileBufRegister(uint64_t base, size_t len, int flags) {
    OPENED;
    auto found = current()->memory.find(base);
    if (flags || found == current()->memory.end() || !current()->holds(base, len)) return {5014, 0};
    if (found->second.registered) return {5023, 0};
    found->second.registered = true;
    return {};
}

Status cuFileBufDeregister(uint64_t base) {
    OPENED;
    auto found = current()->memory.find(base);
    if (found == current()->memory.end() || !found->second.registered) return {5024, 0};
    found->second.registered = false;
    return {};
}

// It belongs to no stream, so it overwrites what a queued kernel has yet to read.
ssize_t cuFileRead(int *handle, uint64_t base, size_t len, off_t offset, off_t at) {
    std::unique_lock guard(lock);
    if (!current()) return -5015;
    Context &context = *current();
    context.numbers["stalled"]++;
    while (context.numbers["stall"]) {
        guard.unlock();
        usleep(10000);
        guard.lock();
    }
    context.numbers["stalled"]--;
    if (!context.holds(base + at, len) || !context.memory[base].registered)
        return -context.fault("a direct read is outside registered memory", 5017);
    if ((len | offset | at) % 4096)
        return -context.fault("a direct read would need a bounce buffer", 5022);
    std::unique_ptr<char, void (*)(void *)> data((char *)aligned_alloc(4096, len), free);
    ssize_t count = pread(*handle, data.get(), len, offset);
    if (count < 0) return -1;
    if (context.numbers["garble"])
        for (ssize_t byte = 100; byte < count; byte += 512) data.get()[byte] ^= 1;
    context.copy((char *)base + at, data.get(), count, base + at);
    context.numbers[is_direct() ? "direct reads" : "compatible reads"]++;
    return count;
}
}
