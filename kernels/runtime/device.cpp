#include "device.hpp"

#ifndef _WIN32
#include <pthread.h>
#endif

#include "errors.hpp"

namespace hipfind {
namespace {

// Never destroyed, since other threads may still launch while the process exits.
struct Shared {
    std::mutex loading, cpu;
    std::unordered_map<std::string, std::unique_ptr<Device>> devices;
};
Shared& shared = *new Shared;

#ifndef _WIN32
void before_fork() { shared.loading.lock(), shared.cpu.lock(); }
void after_fork() { shared.cpu.unlock(), shared.loading.unlock(); }
[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork, after_fork);
#endif

}  // namespace

std::mutex& loading_lock() { return shared.loading; }
std::mutex& cpu_lock() { return shared.cpu; }

Device& Device::open(const std::string& backend, int index) {
    const std::string name = backend + ':' + std::to_string(index);
    if (!shared.devices.count(name))
        shared.devices.emplace(name, (backend == "hip" ? open_hip : backend == "cuda" ? open_cuda : open_cpu)(index));
    return *shared.devices[name];
}

std::shared_ptr<const Module> Device::module(const std::string& code) {
    if (const auto known = modules_.find(code); known != modules_.end()) return known->second;
    const auto module = std::make_shared<Module>(Module{code, nullptr});
    module->handle = load(module->code);
    return modules_[module->code] = module;
}

void Device::unload_unused_code() {
    for (auto& [name, device] : shared.devices) {
        for (auto each = device->modules_.begin(); each != device->modules_.end();) {
            if (each->second.use_count() > 1) {
                ++each;
                continue;
            }
            const Current current(*device);
            const BesideCapture beside_capture(*device);
            device->unload(each->second->handle);
            each = device->modules_.erase(each);
        }
    }
}

}  // namespace hipfind
