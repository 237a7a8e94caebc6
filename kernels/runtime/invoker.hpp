// A plan with its code, on one device.
#pragma once

#include <atomic>
#include <functional>

#include "device.hpp"
#include "hipfind.h"

namespace hipfind {

// Gives the code object that has an id, or fails.
using FetchCode = std::function<std::string(const std::string& id)>;

// What a caller passes to a launch, with its sizes evaluated.
struct Call {
    Values values;
    void* const* tensors;
    const double* scalars;
    void* workspace;
    void* stream;
};

}  // namespace hipfind

struct hipfind_prepared {
    explicit hipfind_prepared(hipfind_invoker& invoker);
    hipfind_prepared(const hipfind_prepared&) = delete;
    ~hipfind_prepared();

    // Whether preparing at these values would have done the same.
    bool serves(hipfind::Values values) const;
    size_t workspace_bytes(hipfind::Values values) const;

    hipfind_invoker& invoker;
    void* memory = nullptr;
    // Every integer that the preparing launches were given.
    std::vector<int64_t> integers;
};

struct hipfind_invoker {
    // Which launches a call runs.
    enum class Launches { All, Preparing, Others };

    hipfind_invoker(hipfind::Plan plan, const hipfind::FetchCode& fetch_code, int device_index);

    void retain() { references_.fetch_add(1, std::memory_order_relaxed); }
    void release() {
        if (references_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
    }

    void load();
    bool needs_workspace(hipfind::Values values, Launches which) const;
    hipfind_status launch(const hipfind::Call& call, const hipfind_prepared* prepared);
    hipfind_status prepare(hipfind::Call call, hipfind_prepared& prepared);
    hipfind_status dry_run(const hipfind::Call& call, hipfind_visitor visit, void* context) const;

    const hipfind::Plan plan;
    // What whoever opens an invoker knows of it. Each may be empty.
    std::string network_config, solver;
    std::vector<int64_t> own_sizes;
    // Null until the code is loaded.
    std::atomic<hipfind::Device*> device{nullptr};

private:
    // A tensor map as its first launch encoded it. Later ones copy it, and change only its address.
    struct EncodedMap {
        enum State { Empty, Writing, Ready };
        std::atomic<State> state{Empty};
        char cell[hipfind::TensorMap::cell_bytes];
    };

    struct LoadedLaunch {
        std::shared_ptr<const hipfind::Module> module;
        hipfind::Kernel kernel;
        std::unique_ptr<EncodedMap[]> maps;
    };

    static bool includes(Launches which, const hipfind::Launch& launch);
    hipfind_status check_addresses(const hipfind::Call& call, Launches which) const;
    hipfind_status check_and_load(const hipfind::Call& call, Launches which);
    void run(const hipfind::Call& call, Launches which, void* prepared_memory);
    void write_map(EncodedMap& encoded, void* cell, const hipfind::TensorMap& map);

    const int device_index_;
    std::atomic<size_t> references_{1};
    // By id, until they are loaded.
    std::unordered_map<std::string, std::string> codes_;
    std::vector<LoadedLaunch> loaded_;
};
