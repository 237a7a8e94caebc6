// AMD's HIP runtime, from version 6. A machine can have several copies, so this takes the one that the process has loaded.
#include <cstring>

#include "device.hpp"
#include "libraries.hpp"

namespace hipfind {
namespace {

std::string loaded_hip_runtime() {
#ifdef _WIN32
    const std::vector<std::string> copies = Library::loaded("amdhip64");
#else
    const std::vector<std::string> copies = Library::loaded("libamdhip64");
#endif
    if (copies.empty()) fail(HIPFIND_WRONG_DEVICE, "this invoker is for an AMD GPU, but the process has not loaded the HIP runtime");
    if (copies.size() > 1)
        fail(HIPFIND_WRONG_DEVICE, "two copies of the HIP runtime are loaded, %s and %s, and neither knows the other's streams and memory",
             copies[0].c_str(), copies[1].c_str());
    return copies[0];
}

// The fields of hipDeviceProp_tR0600 that are needed here. That version's layout does not change.
struct HipProperties {
    char before_lds[296];
    size_t lds_bytes;
    char before_units[84];
    int compute_units;
    char before_arch[768];
    char arch[256];
    char rest[632];
};
static_assert(offsetof(HipProperties, compute_units) == 388 && offsetof(HipProperties, arch) == 1160);

class HipDevice final : public Device {
public:
    explicit HipDevice(int index) : index_(index) {
        HipProperties properties{};
        if (const int status = hipGetDeviceProperties(&properties, index)) {
            hipGetLastError();
            fail(HIPFIND_WRONG_DEVICE, "opening hip:%d failed: %s", index, hipGetErrorName(status));
        }
        // The name may carry features, as in gfx942:sramecc+:xnack-. Code built without them runs under any.
        arch_.assign(properties.arch, std::strcspn(properties.arch, ":"));
        compute_units_ = properties.compute_units;
        lds_bytes_ = int64_t(properties.lds_bytes);
    }

    Kernel kernel(const Module& module, const Launch& launch) override {
        void* function = nullptr;
        check(hipModuleGetFunction(&function, module.handle, launch.kernel.c_str()), "finding the kernel ", launch.kernel.c_str());
        return {function, lds_bytes_};
    }

    void launch(const Kernel& kernel, const char* name, const uint32_t* n, void** arguments, void* stream) override {
        check(hipModuleLaunchKernel(kernel.function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], stream, arguments, nullptr),
              "launching ", name);
    }

    void encode_map(void*, const TensorMap&, uint64_t) override { fail(HIPFIND_DEVICE_ERROR, "%s has no tensor maps", arch_.c_str()); }
    void aim_map(void*, uint64_t) override {}

    void* allocate(size_t size_bytes) override {
        void* address = nullptr;
        check(hipMalloc(&address, size_bytes), "allocating memory");
        return address;
    }

    void free(void* address) noexcept override { ignore(hipFree(address)); }
    void synchronize(void* stream) override { check(hipStreamSynchronize(stream), "hipStreamSynchronize"); }

    void fill(void* address, int byte, size_t size_bytes, void* stream) override {
        check(hipMemsetAsync(address, byte, size_bytes, stream), "hipMemsetAsync");
    }

    bool is_capturing(void* stream) override {
        int state = 0;
        check(hipStreamIsCapturing(stream, &state), "hipStreamIsCapturing");
        return state;
    }

private:
    int enter() override {
        int current = 0;
        check(hipGetDevice(&current), "hipGetDevice");
        if (current == index_) return unchanged;
        check(hipSetDevice(index_), "hipSetDevice");
        return current;
    }

    void leave(int previous) noexcept override { ignore(hipSetDevice(previous)); }
    void exchange_capture_mode(int* mode) noexcept override { ignore(hipThreadExchangeStreamCaptureMode(mode)); }

    void* load(const std::string& code) override {
        loaded_hip_runtime();  // fails if a second copy has been loaded since the device was opened
        void* module = nullptr;
        check(hipModuleLoadData(&module, code.c_str()), "loading a code object");
        return module;
    }

    void unload(void* module) noexcept override { ignore(hipModuleUnload(module)); }

    // HIP remembers an error, and the caller's next check would take it for its own.
    void ignore(int status) const {
        if (status) hipGetLastError();
    }

    void check(int status, const char* doing, const char* what = "") const {
        constexpr int out_of_memory = 2;
        ignore(status);
        if (status)
            fail(status == out_of_memory ? HIPFIND_OUT_OF_MEMORY : HIPFIND_DEVICE_ERROR, "%s%s failed: %s", doing, what,
                 hipGetErrorName(status));
    }

    const Library runtime_{loaded_hip_runtime(), HIPFIND_WRONG_DEVICE, "the HIP runtime"};
    int (*hipGetLastError)() = runtime_["hipGetLastError"];
    const char* (*hipGetErrorName)(int) = runtime_["hipGetErrorName"];
    int (*hipGetDeviceProperties)(HipProperties*, int) = runtime_["hipGetDevicePropertiesR0600"];
    int (*hipGetDevice)(int*) = runtime_["hipGetDevice"];
    int (*hipSetDevice)(int) = runtime_["hipSetDevice"];
    int (*hipModuleLoadData)(void**, const void*) = runtime_["hipModuleLoadData"];
    int (*hipModuleUnload)(void*) = runtime_["hipModuleUnload"];
    int (*hipModuleGetFunction)(void**, void*, const char*) = runtime_["hipModuleGetFunction"];
    int (*hipModuleLaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                                 void**) = runtime_["hipModuleLaunchKernel"];
    int (*hipMalloc)(void**, size_t) = runtime_["hipMalloc"];
    int (*hipFree)(void*) = runtime_["hipFree"];
    int (*hipMemsetAsync)(void*, int, size_t, void*) = runtime_["hipMemsetAsync"];
    int (*hipStreamSynchronize)(void*) = runtime_["hipStreamSynchronize"];
    int (*hipStreamIsCapturing)(void*, int*) = runtime_["hipStreamIsCapturing"];
    int (*hipThreadExchangeStreamCaptureMode)(int*) = runtime_["hipThreadExchangeStreamCaptureMode"];

    const int index_;
    int64_t lds_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_hip(int index) { return std::make_unique<HipDevice>(index); }

}  // namespace hipfind
