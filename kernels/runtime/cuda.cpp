// NVIDIA's driver, in a device's primary context, which PyTorch and the CUDA runtime share. Constants are from cuda.h.
#include "device.hpp"
#include "libraries.hpp"

namespace hipfind {
namespace {

class CudaDevice final : public Device {
public:
    explicit CudaDevice(int index) {
        constexpr int units = 16, capability_major = 75, capability_minor = 76, most_lds_with_opt_in = 97;
        int handle = 0;
        if (const int status = cuInit(0)) fail(HIPFIND_WRONG_DEVICE, "starting the NVIDIA driver failed: %s", name_of(status));
        if (const int status = cuDeviceGet(&handle, index))
            fail(HIPFIND_WRONG_DEVICE, "opening cuda:%d failed: %s", index, name_of(status));
        const auto attribute = [&](int which) {
            int value = 0;
            check(cuDeviceGetAttribute(&value, which, handle), "cuDeviceGetAttribute");
            return value;
        };
        arch_ = "sm" + std::to_string(10 * attribute(capability_major) + attribute(capability_minor));
        compute_units_ = attribute(units);
        lds_bytes_ = attribute(most_lds_with_opt_in);
        check(cuDevicePrimaryCtxRetain(&context_, handle), "cuDevicePrimaryCtxRetain");
    }

    Kernel kernel(const Module& module, const Launch& launch) override {
        constexpr int static_lds = 1, most_dynamic_lds = 8, lds_without_opt_in = 48 * 1024;
        void* function = nullptr;
        int static_bytes = 0;
        check(cuModuleGetFunction(&function, module.handle, launch.kernel.c_str()), "finding the kernel ", launch.kernel.c_str());
        check(cuFuncGetAttribute(&static_bytes, static_lds, function), "cuFuncGetAttribute");
        // The limit belongs to the kernel, which other launches share, so it is raised as far as it goes.
        if (launch.lds_bytes().varies() || static_bytes + launch.lds_bytes().constant > lds_without_opt_in)
            check(cuFuncSetAttribute(function, most_dynamic_lds, lds_bytes_ - static_bytes), "cuFuncSetAttribute");
        return {function, lds_bytes_ - static_bytes};
    }

    void launch(const Kernel& kernel, const char* name, const uint32_t* n, void** arguments, void* stream) override {
        check(cuLaunchKernel(kernel.function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], stream, arguments, nullptr),
              "launching ", name);
    }

    void encode_map(void* cell, const TensorMap& map, uint64_t address) override {
        constexpr int uint16 = 1, no_interleave = 0, swizzle_128b = 3, l2_promotion_128b = 2, fill_with_zeros = 0;
        uint32_t spans[TensorMap::rank], steps[TensorMap::rank];
        for (int axis = 0; axis < TensorMap::rank; ++axis) {
            spans[axis] = uint32_t(map.box[axis] * map.steps[axis]);
            steps[axis] = uint32_t(map.steps[axis]);
        }
        check(cuTensorMapEncodeTiled(cell, uint16, TensorMap::rank, address, map.lengths.data(), map.strides.data() + 1, spans,
                                     steps, no_interleave, swizzle_128b, l2_promotion_128b, fill_with_zeros),
              "encoding a tensor map");
    }

    void aim_map(void* cell, uint64_t address) override { check(cuTensorMapReplaceAddress(cell, address), "aiming a tensor map"); }

    void* allocate(size_t size_bytes) override {
        void* address = nullptr;
        check(cuMemAlloc(&address, size_bytes), "allocating memory");
        return address;
    }

    void free(void* address) noexcept override { cuMemFree(address); }
    void synchronize(void* stream) override { check(cuStreamSynchronize(stream), "cuStreamSynchronize"); }

    void fill(void* address, int byte, size_t size_bytes, void* stream) override {
        check(cuMemsetD8Async(address, uint8_t(byte), size_bytes, stream), "cuMemsetD8Async");
    }

    bool is_capturing(void* stream) override {
        int state = 0;
        check(cuStreamIsCapturing(stream, &state), "cuStreamIsCapturing");
        return state;
    }

private:
    int enter() override {
        void* current = nullptr;
        if (!cuCtxGetCurrent(&current) && current == context_) return unchanged;
        check(cuCtxPushCurrent(context_), "cuCtxPushCurrent");
        return 0;
    }

    void leave(int) noexcept override {
        void* popped;
        cuCtxPopCurrent(&popped);
    }

    void exchange_capture_mode(int* mode) noexcept override { cuThreadExchangeStreamCaptureMode(mode); }

    void* load(const std::string& code) override {
        void* module = nullptr;
        check(cuModuleLoadData(&module, code.c_str()), "loading a code object");
        return module;
    }

    void unload(void* module) noexcept override { cuModuleUnload(module); }

    const char* name_of(int status) const {
        const char* name = nullptr;
        return cuGetErrorName(status, &name) ? "an unknown error" : name;
    }

    void check(int status, const char* doing, const char* what = "") const {
        constexpr int out_of_memory = 2;
        if (status)
            fail(status == out_of_memory ? HIPFIND_OUT_OF_MEMORY : HIPFIND_DEVICE_ERROR, "%s%s failed: %s", doing, what,
                 name_of(status));
    }

    const Library driver_ = Library::of_system("libcuda.so.1", "nvcuda.dll", "the NVIDIA driver", HIPFIND_WRONG_DEVICE);
    int (*cuInit)(unsigned) = driver_["cuInit"];
    int (*cuGetErrorName)(int, const char**) = driver_["cuGetErrorName"];
    int (*cuDeviceGet)(int*, int) = driver_["cuDeviceGet"];
    int (*cuDeviceGetAttribute)(int*, int, int) = driver_["cuDeviceGetAttribute"];
    int (*cuDevicePrimaryCtxRetain)(void**, int) = driver_["cuDevicePrimaryCtxRetain"];
    int (*cuCtxGetCurrent)(void**) = driver_["cuCtxGetCurrent"];
    int (*cuCtxPushCurrent)(void*) = driver_["cuCtxPushCurrent_v2"];
    int (*cuCtxPopCurrent)(void**) = driver_["cuCtxPopCurrent_v2"];
    int (*cuModuleLoadData)(void**, const void*) = driver_["cuModuleLoadData"];
    int (*cuModuleUnload)(void*) = driver_["cuModuleUnload"];
    int (*cuModuleGetFunction)(void**, void*, const char*) = driver_["cuModuleGetFunction"];
    int (*cuFuncGetAttribute)(int*, int, void*) = driver_["cuFuncGetAttribute"];
    int (*cuFuncSetAttribute)(void*, int, int) = driver_["cuFuncSetAttribute"];
    int (*cuLaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                          void**) = driver_["cuLaunchKernel"];
    int (*cuTensorMapEncodeTiled)(void*, int, uint32_t, uint64_t, const int64_t*, const int64_t*, const uint32_t*,
                                  const uint32_t*, int, int, int, int) = driver_["cuTensorMapEncodeTiled"];
    int (*cuTensorMapReplaceAddress)(void*, uint64_t) = driver_["cuTensorMapReplaceAddress"];
    int (*cuMemAlloc)(void**, size_t) = driver_["cuMemAlloc_v2"];
    int (*cuMemFree)(void*) = driver_["cuMemFree_v2"];
    int (*cuMemsetD8Async)(void*, uint8_t, size_t, void*) = driver_["cuMemsetD8Async"];
    int (*cuStreamSynchronize)(void*) = driver_["cuStreamSynchronize"];
    int (*cuStreamIsCapturing)(void*, int*) = driver_["cuStreamIsCapturing"];
    int (*cuThreadExchangeStreamCaptureMode)(int*) = driver_["cuThreadExchangeStreamCaptureMode"];

    void* context_ = nullptr;
    int lds_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> open_cuda(int index) { return std::make_unique<CudaDevice>(index); }

}  // namespace hipfind
