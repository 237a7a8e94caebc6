// A device of one of the back ends, and the code that is loaded on it.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "plan.hpp"

namespace hipfind {

struct Module {
    // A driver may read the image as late as a kernel's first launch.
    std::string code;
    void* handle;
};

struct Kernel {
    void* function;
    int64_t most_lds_bytes;
};

// A failure of any method throws. Those that are virtual need the device to be current, but for `enter`.
class Device {
public:
    // While one lives, the device is this thread's current one. The caller's own comes back afterwards.
    class Current {
    public:
        explicit Current(Device& device) : device_(device), previous_(device.enter()) {}
        Current(const Current&) = delete;
        ~Current() {
            if (previous_ != unchanged) device_.leave(previous_);
        }

    private:
        Device& device_;
        const int previous_;
    };

    // While one lives, this thread may load and allocate without spoiling a graph capture, its own or another thread's.
    class BesideCapture {
    public:
        explicit BesideCapture(Device& device) : device_(device) { device_.exchange_capture_mode(&mode_); }
        BesideCapture(const BesideCapture&) = delete;
        ~BesideCapture() { device_.exchange_capture_mode(&mode_); }

    private:
        Device& device_;
        int mode_ = 2;  // "relaxed", in HIP and CUDA
    };

    virtual ~Device() = default;

    // A device is never closed. The caller holds `loading_lock`, as for the next two.
    static Device& open(const std::string& backend, int index);
    static void unload_unused_code();
    std::shared_ptr<const Module> module(const std::string& code);

    const std::string& arch() const { return arch_; }
    int compute_units() const { return compute_units_; }
    // The cpu runs code that was built in any GPU's form, such as cpu-gfx1100.
    bool runs(const std::string& arch) const { return arch == arch_ || (arch_ == "cpu" && arch.rfind("cpu-", 0) == 0); }

    virtual Kernel kernel(const Module& module, const Launch& launch) = 0;
    virtual void launch(const Kernel& kernel, const char* name, const uint32_t* shape, void** arguments, void* stream) = 0;
    virtual void encode_map(void* cell, const TensorMap& map, uint64_t address) = 0;
    virtual void aim_map(void* cell, uint64_t address) = 0;

    virtual void* allocate(size_t size_bytes) = 0;
    virtual void free(void* address) noexcept = 0;
    virtual void fill(void* address, int byte, size_t size_bytes, void* stream) = 0;
    virtual void synchronize(void* stream) = 0;
    virtual bool is_capturing(void* stream) = 0;

protected:
    static constexpr int unchanged = -1;
    // Returns what `leave` needs, or `unchanged` if the device was current already.
    virtual int enter() = 0;
    virtual void leave(int previous) noexcept = 0;
    virtual void exchange_capture_mode(int* mode) noexcept = 0;
    virtual void* load(const std::string& code) = 0;
    virtual void unload(void* handle) noexcept = 0;

    std::string arch_ = "cpu";
    int compute_units_ = 1;

private:
    std::unordered_map<std::string_view, std::shared_ptr<const Module>> modules_;
};

std::unique_ptr<Device> open_cpu(int index), open_cuda(int index), open_hip(int index);

// A fork waits for both of these, so that the child finds them free. Whoever needs both takes the first one first.
std::mutex& loading_lock();
std::mutex& cpu_lock();

}  // namespace hipfind
