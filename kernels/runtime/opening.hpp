// What saved invokers, answers and bundles have in common: the device that a caller names, and the last checks.
#pragma once

#include "errors.hpp"
#include "invoker.hpp"

namespace hipfind {

// A device as a caller names it: hip:0, cuda:1, cpu, or the cpu in a GPU's form, such as cpu:gfx1100.
struct Selector {
    explicit Selector(const char* text);

    std::string name, backend;
    int index = 0;
    // The architecture that the name asks for, if it does.
    std::string arch;
};

// What a source knows of an invoker. Each may be empty.
struct Provenance {
    std::string network_config, solver;
    // For a family's invoker. Any other has those of its x.
    std::vector<int64_t> sizes;
};

// An invoker with one reference, which is loaded on the device.
hipfind_invoker* open_invoker(Plan plan, const FetchCode& fetch_code, const Selector& device, Provenance provenance);

// Runs `read`, and puts the name of what it was reading before any complaint about the data.
template <class Read>
auto reading(const char* name, const char* kind, Read read) {
    try {
        return read();
    } catch (const Failure& failure) {
        if (failure.status != HIPFIND_BAD_DATA) throw;
        fail(HIPFIND_BAD_DATA, "%s is damaged, or is not %s that this version reads: %s", name, kind, last_error);
    }
}

}  // namespace hipfind
