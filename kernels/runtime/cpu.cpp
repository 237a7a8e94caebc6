// The cpu back end. A code object is a shared library, and a launch has finished when it returns.
#include "device.hpp"
#include "libraries.hpp"

#ifdef _WIN32
std::unique_ptr<hipfind::Device> hipfind::open_cpu(int) { fail(HIPFIND_WRONG_DEVICE, "the cpu device needs Linux"); }
#else
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace hipfind {
namespace {

// HfLaunch of platform/fibers.h.
struct CpuLaunch {
    uint32_t shape[7], stack_bytes;
    void** arguments;
    void *lds, *stacks;
    const char* fault;
};

// TensorMap of platform/tma_cpu.h.
struct CpuMap {
    uint64_t address;
    TensorMap map;
};
static_assert(sizeof(CpuMap) <= TensorMap::cell_bytes);

class CpuDevice final : public Device {
public:
    CpuDevice() {
        const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        lds_ = mmap(nullptr, lds_room_bytes + stack_bytes * most_threads, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (lds_ == MAP_FAILED) fail(HIPFIND_OUT_OF_MEMORY, "cannot allocate the cpu device's stacks");
        stacks_ = static_cast<char*>(lds_) + lds_room_bytes;
    }

    Kernel kernel(const Module& module, const Launch& launch) override {
        void* const function = Library(module.handle).find(launch.kernel.c_str());
        if (!function) fail(HIPFIND_DEVICE_ERROR, "the code object has no kernel %s", launch.kernel.c_str());
        return {function, most_lds_bytes};
    }

    // Launches take turns: they share the stacks, and a library keeps the running thread's indices in static variables.
    void launch(const Kernel& kernel, const char* name, const uint32_t* shape, void** arguments, void*) override {
        CpuLaunch record{{}, stack_bytes, arguments, lds_, stacks_, nullptr};
        std::memcpy(record.shape, shape, sizeof record.shape);
        const std::lock_guard alone(cpu_lock());
        reinterpret_cast<void (*)(CpuLaunch*)>(kernel.function)(&record);
        if (record.fault) fail(HIPFIND_DEVICE_ERROR, "%s: %s", name, record.fault);
    }

    void encode_map(void* cell, const TensorMap& map, uint64_t address) override { new (cell) CpuMap{address, map}; }
    void aim_map(void* cell, uint64_t address) override { static_cast<CpuMap*>(cell)->address = address; }

    void* allocate(size_t size_bytes) override {
        void* address = nullptr;
        if (posix_memalign(&address, HIPFIND_WORKSPACE_ALIGNMENT, size_bytes))
            fail(HIPFIND_OUT_OF_MEMORY, "cannot allocate %zu bytes", size_bytes);
        return address;
    }

    void free(void* address) noexcept override { std::free(address); }
    void fill(void* address, int byte, size_t size_bytes, void*) override { std::memset(address, byte, size_bytes); }
    void synchronize(void*) override {}
    bool is_capturing(void*) override { return false; }

private:
    // Not a power of two, so that the fibers' stack tops fall in different cache sets.
    static constexpr uint32_t stack_bytes = 128 * 1024 + 320;
    // The most of any GPU whose form the cpu takes, and that with room for a faulty kernel to write past it.
    static constexpr int64_t most_lds_bytes = 227 * 1024, lds_room_bytes = 512 * 1024;

    int enter() override { return unchanged; }
    void leave(int) noexcept override {}
    void exchange_capture_mode(int*) noexcept override {}

    // From a file of its own, so that nothing else in the process shares the library's static variables.
    void* load(const std::string& code) override {
        const char* const named = std::getenv("TMPDIR");
        const std::string folder = named && !access(named, W_OK) ? named : "/tmp";
        struct File {
            std::string path;
            int descriptor = mkstemp(path.data());
            ~File() {
                if (descriptor >= 0) close(descriptor), unlink(path.c_str());
            }
        } file{folder + "/hipfind-" + std::to_string(++loaded_count_) + "-XXXXXX"};
        for (size_t done = 0; done < code.size();) {
            const ssize_t count = file.descriptor < 0 ? -1 : write(file.descriptor, code.data() + done, code.size() - done);
            if (count < 0) fail(HIPFIND_DEVICE_ERROR, "cannot write a code object to %s: %s", folder.c_str(), std::strerror(errno));
            done += count;
        }
        return Library(file.path, HIPFIND_DEVICE_ERROR, "the code object").handle();
    }

    void unload(void* module) noexcept override { Library(module).close(); }

    void *lds_, *stacks_;
    size_t loaded_count_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_cpu(int index) {
    if (index) fail(HIPFIND_WRONG_DEVICE, "this invoker is for the cpu, whose number is 0 and not %d", index);
    return std::make_unique<CpuDevice>();
}

}  // namespace hipfind
#endif
