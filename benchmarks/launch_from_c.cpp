// The timed loops of launch_from_c.py: hipfind_launch, and the driver's own call on the same kernel.
#include <dlfcn.h>
#include <hipfind.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

// Few enough launches that the device's queue never fills, which would make the host wait.
constexpr int launches_per_round = 200, rounds = 300;

void check(int status, const char* doing) {
    if (!status) return;
    std::fprintf(stderr, "%s failed with %d. %s\n", doing, status, hipfind_last_error());
    std::exit(1);
}

// HIP's and CUDA's functions differ only in their names.
struct Driver {
    void* library;
    bool is_hip;

    template <class... Arguments>
    auto find(const char* hip_name, const char* cuda_name) const {
        return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, is_hip ? hip_name : cuda_name));
    }
};

// The arguments of an invoker's only launch, copied for the driver's own call.
struct Copied {
    hipfind_launch_form form;
    std::string kernel;
    std::vector<std::string> arguments;
};

void copy_launch(const hipfind_launch_form* launch, void* to) {
    Copied& copied = *static_cast<Copied*>(to) = {*launch, launch->kernel, {}};
    for (size_t index = 0; index < launch->argument_count; ++index)
        copied.arguments.emplace_back(static_cast<const char*>(launch->arguments[index]), launch->argument_sizes[index]);
}

template <class Launch>
double time_us(Launch launch) {
    const auto start = std::chrono::steady_clock::now();
    for (int count = 0; count < launches_per_round; ++count) check(launch(), "a launch");
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / launches_per_round;
}

double median(std::vector<double>& times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

}  // namespace

// Gives the median times of both, which take turns. Without a driver's path, it times hipfind_launch alone.
extern "C" void compare(hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors,
                        const char* driver_path, const char* code, double* ours_us, double* drivers_us) {
    const auto ours = [&] { return hipfind_launch(invoker, sizes, size_count, tensors, nullptr, nullptr, nullptr, nullptr); };
    std::vector<double> our_times, drivers_times;
    check(hipfind_load(invoker), "loading");
    if (!driver_path) {
        for (int round = 0; round < rounds; ++round) our_times.push_back(time_us(ours));
        *ours_us = median(our_times);
        return;
    }

    const Driver driver{dlopen(driver_path, RTLD_NOW), hipfind_backend(invoker) == std::string("hip")};
    void *context, *module, *function;
    if (!driver.is_hip) {
        check(driver.find<void**, int>("", "cuDevicePrimaryCtxRetain")(&context, 0), "retaining the context");
        check(driver.find<void*>("", "cuCtxSetCurrent")(context), "setting the context");
    }
    Copied copied;
    check(hipfind_dry_run(invoker, sizes, size_count, tensors, nullptr, nullptr, copy_launch, &copied), "a dry run");
    check(driver.find<void**, const char*>("hipModuleLoadData", "cuModuleLoadData")(&module, code), "loading");
    check(driver.find<void**, void*, const char*>("hipModuleGetFunction", "cuModuleGetFunction")(&function, module, copied.kernel.c_str()),
          "finding the kernel");
    std::vector<void*> arguments;
    for (std::string& argument : copied.arguments) arguments.push_back(argument.data());
    using U = unsigned;
    const auto launch = driver.find<void*, U, U, U, U, U, U, U, void*, void**, void**>("hipModuleLaunchKernel", "cuLaunchKernel");
    const auto synchronize = driver.find<>("hipDeviceSynchronize", "cuCtxSynchronize");
    const auto drivers = [&] {
        return launch(function, copied.form.grid[0], 1, 1, copied.form.block[0], 1, 1, 0, nullptr, arguments.data(), nullptr);
    };
    for (int round = 0; round < rounds; ++round) {
        our_times.push_back(time_us(ours));
        check(synchronize(), "waiting");
        drivers_times.push_back(time_us(drivers));
        check(synchronize(), "waiting");
    }
    *ours_us = median(our_times);
    *drivers_us = median(drivers_times);
}
