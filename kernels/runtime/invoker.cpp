#include "invoker.hpp"

#include <cinttypes>
#include <cstring>

#include "errors.hpp"

using namespace hipfind;

namespace {

// Prepared memory holds the plan's prepared parts one after another, each aligned like the workspace.
int64_t room_for(const Part& part, Values values) {
    constexpr int64_t unit = HIPFIND_WORKSPACE_ALIGNMENT;
    return (part.size_bytes(values) + unit - 1) / unit * unit;
}

// Where an address lies in prepared memory, if it is in a prepared part of the workspace.
std::optional<int64_t> prepared_offset(const Plan& plan, const AddressField& field, Values values) {
    if (field.tensor != AddressField::workspace) return std::nullopt;
    int64_t start = 0;
    for (const Part& part : plan.prepared_parts) {
        const int64_t inside = field.offset(values) - part.offset(values);
        if (inside >= 0 && inside < part.size_bytes(values)) return start + inside;
        start += room_for(part, values);
    }
    return std::nullopt;
}

// Visits the integers that decide what prepared memory holds.
template <class Visit>
void for_each_preparing_integer(const Plan& plan, Values values, Visit visit) {
    for (const Part& part : plan.prepared_parts) visit(part.size_bytes(values));
    for (const Launch& launch : plan.launches) {
        if (!launch.prepares) continue;
        for (const Number& number : launch.shape) visit(number(values));
        for (const FormulaField& field : launch.formulas) visit(values[field.place]);
        for (const AddressField& field : launch.addresses)
            visit(field.tensor == AddressField::workspace ? prepared_offset(plan, field, values).value_or(-1) : field.offset(values));
    }
}

// One launch with all its values in place. It lives on the caller's stack, so that threads share nothing that they write.
struct FilledLaunch {
    alignas(TensorMap::cell_alignment) char bytes[most_argument_bytes];
    void* arguments[most_arguments];
    uint32_t shape[7];

    void fill(const Plan& plan, const Launch& launch, const Call& call, void* prepared_memory) {
        const double* const scalars = call.scalars ? call.scalars : plan.scalar_defaults.data();
        std::memcpy(bytes, launch.bytes.data(), launch.bytes.size());
        for (const FormulaField& field : launch.formulas) store(bytes + field.at, field.type, call.values[field.place]);
        for (const ScalarField& field : launch.scalars) store(bytes + field.at, field.type, scalars[field.scalar]);
        for (const AddressField& field : launch.addresses) {
            void* const base = field.tensor == AddressField::workspace ? call.workspace : call.tensors[field.tensor];
            uint64_t address = reinterpret_cast<uintptr_t>(base) + field.offset(call.values);
            if (const auto offset = prepared_memory ? prepared_offset(plan, field, call.values) : std::nullopt)
                address = reinterpret_cast<uintptr_t>(prepared_memory) + *offset;
            store(bytes + field.at, Type::Uint64, address);
        }
        for (size_t each = 0; each < launch.argument_starts.size(); ++each) arguments[each] = bytes + launch.argument_starts[each];
        for (size_t each = 0; each < launch.shape.size(); ++each) shape[each] = uint32_t(launch.shape[each](call.values));
    }
};

hipfind_status check_address(const char* name, const void* address, int64_t alignment_bytes) {
    if (!address) return refuse(HIPFIND_BAD_ARGUMENT, "%s is NULL", name);
    if (!(reinterpret_cast<uintptr_t>(address) & (alignment_bytes - 1))) return HIPFIND_OK;
    return refuse(HIPFIND_MISALIGNED, "%s must be aligned to %" PRId64 " bytes, but it starts at %p", name, alignment_bytes, address);
}

}  // namespace

hipfind_prepared::hipfind_prepared(hipfind_invoker& invoker) : invoker(invoker) { invoker.retain(); }

hipfind_prepared::~hipfind_prepared() {
    if (memory) {
        guarded([&] {
            Device& device = *invoker.device;
            const Device::Current current(device);
            const Device::BesideCapture beside_capture(device);
            device.free(memory);
            return HIPFIND_OK;
        });
    }
    invoker.release();
}

bool hipfind_prepared::serves(Values values) const {
    if (!invoker.plan.is_family) return true;
    bool is_same = true;
    const int64_t* earlier = integers.data();
    for_each_preparing_integer(invoker.plan, values, [&](int64_t integer) { is_same &= integer == *earlier++; });
    return is_same;
}

size_t hipfind_prepared::workspace_bytes(Values values) const {
    const auto which = serves(values) ? hipfind_invoker::Launches::Others : hipfind_invoker::Launches::All;
    return invoker.needs_workspace(values, which) ? invoker.plan.workspace_bytes(values) : 0;
}

hipfind_invoker::hipfind_invoker(Plan given, const FetchCode& fetch_code, int device_index)
    : plan(std::move(given)), device_index_(device_index) {
    for (const Launch& launch : plan.launches)
        if (!codes_.count(launch.code_id)) codes_[launch.code_id] = fetch_code(launch.code_id);
}

void hipfind_invoker::load() {
    if (device.load(std::memory_order_acquire)) return;
    const std::lock_guard alone(loading_lock());
    if (device) return;
    Device& opened = Device::open(plan.backend, device_index_);
    if (!opened.runs(plan.arch))
        fail(HIPFIND_WRONG_DEVICE, "this invoker was built for %s, but %s:%d is a %s", plan.arch.c_str(), plan.backend.c_str(),
             device_index_, opened.arch().c_str());
    const Device::Current current(opened);
    const Device::BesideCapture beside_capture(opened);
    std::vector<LoadedLaunch> loaded;
    for (const Launch& launch : plan.launches) {
        const auto module = opened.module(codes_[launch.code_id]);
        size_t map_count = 0;
        for (const AddressField& field : launch.addresses) map_count += field.map.has_value();
        loaded.push_back({module, opened.kernel(*module, launch), map_count ? std::make_unique<EncodedMap[]>(map_count) : nullptr});
    }
    loaded_ = std::move(loaded);
    codes_.clear();
    device.store(&opened, std::memory_order_release);
}

hipfind_status hipfind_invoker::launch(const Call& call, const hipfind_prepared* prepared) {
    if (prepared && &prepared->invoker != this) return refuse(HIPFIND_BAD_ARGUMENT, "the weights were prepared by another invoker");
    const Launches which = prepared && prepared->serves(call.values) ? Launches::Others : Launches::All;
    if (const hipfind_status status = check_and_load(call, which)) return status;
    const Device::Current current(*device);
    run(call, which, which == Launches::Others ? prepared->memory : nullptr);
    return HIPFIND_OK;
}

hipfind_status hipfind_invoker::prepare(Call call, hipfind_prepared& prepared) {
    if (plan.prepared_parts.empty()) return HIPFIND_OK;
    if (const hipfind_status status = check_and_load(call, Launches::Preparing)) return status;
    Device& on = *device;
    const Device::Current current(on);
    if (on.is_capturing(call.stream)) return refuse(HIPFIND_BAD_ARGUMENT, "weights cannot be prepared in a graph capture");
    const Device::BesideCapture beside_capture(on);
    for_each_preparing_integer(plan, call.values, [&](int64_t integer) { prepared.integers.push_back(integer); });
    size_t size_bytes = 0;
    for (const Part& part : plan.prepared_parts) size_bytes += room_for(part, call.values);
    prepared.memory = on.allocate(size_bytes);
    const auto free = [&](void* address) { on.free(address); };
    std::unique_ptr<void, decltype(free)> own_workspace(nullptr, free);
    if (!call.workspace && needs_workspace(call.values, Launches::Preparing)) {
        own_workspace.reset(on.allocate(plan.workspace_bytes(call.values)));
        call.workspace = own_workspace.get();
    }
    on.fill(prepared.memory, 0xFF, size_bytes, call.stream);  // NaNs, so that a find sees a read of what was not written
    run(call, Launches::Preparing, prepared.memory);
    on.synchronize(call.stream);
    return HIPFIND_OK;
}

bool hipfind_invoker::includes(Launches which, const Launch& launch) {
    return which == Launches::All || launch.prepares == (which == Launches::Preparing);
}

bool hipfind_invoker::needs_workspace(Values values, Launches which) const {
    if (!plan.workspace_bytes(values)) return false;
    if (which == Launches::All) return true;
    for (const Launch& launch : plan.launches)
        for (const AddressField& field : launch.addresses)
            if (includes(which, launch) && field.tensor == AddressField::workspace && !prepared_offset(plan, field, values)) return true;
    return false;
}

hipfind_status hipfind_invoker::check_addresses(const Call& call, Launches which) const {
    if (!call.tensors && !plan.tensors.empty()) return refuse(HIPFIND_BAD_ARGUMENT, "tensors is NULL");
    for (size_t index = 0; index < plan.tensors.size(); ++index) {
        const Tensor& tensor = plan.tensors[index];
        const bool is_used = (tensor.is_used_in_preparing && which != Launches::Others) ||
                             (tensor.is_used_afterwards && which != Launches::Preparing);
        if (!is_used) continue;
        if (const auto status = check_address(tensor.name.c_str(), call.tensors[index], tensor.alignment_bytes)) return status;
    }
    if (!needs_workspace(call.values, which) || (which == Launches::Preparing && !call.workspace)) return HIPFIND_OK;
    return check_address("the workspace", call.workspace, HIPFIND_WORKSPACE_ALIGNMENT);
}

// Everything that can be known to fail, before the first launch is queued.
hipfind_status hipfind_invoker::check_and_load(const Call& call, Launches which) {
    if (const hipfind_status status = check_addresses(call, which)) return status;
    load();
    for (size_t index = 0; index < loaded_.size(); ++index) {
        const Number& lds_bytes = plan.launches[index].lds_bytes();
        const int64_t needed = lds_bytes(call.values), most = loaded_[index].kernel.most_lds_bytes;
        if (needed > most)
            return refuse(lds_bytes.varies() ? HIPFIND_OUTSIDE_CONDITIONS : HIPFIND_WRONG_DEVICE,
                          "%" PRId64 " bytes of LDS pass the limit of %" PRId64, needed, most);
    }
    return HIPFIND_OK;
}

void hipfind_invoker::run(const Call& call, Launches which, void* prepared_memory) {
    FilledLaunch filled;
    for (size_t index = 0; index < loaded_.size(); ++index) {
        const Launch& launch = plan.launches[index];
        if (!includes(which, launch)) continue;
        filled.fill(plan, launch, call, prepared_memory);
        EncodedMap* next_map = loaded_[index].maps.get();
        for (const AddressField& field : launch.addresses)
            if (field.map) write_map(*next_map++, filled.bytes + field.at, *field.map);
        device.load()->launch(loaded_[index].kernel, launch.kernel.c_str(), filled.shape, filled.arguments, call.stream);
    }
}

hipfind_status hipfind_invoker::dry_run(const Call& call, hipfind_visitor visit, void* context) const {
    if (const hipfind_status status = check_addresses(call, Launches::All)) return status;
    FilledLaunch filled;
    for (const Launch& launch : plan.launches) {
        filled.fill(plan, launch, call, nullptr);
        const uint32_t* n = filled.shape;
        const hipfind_launch_form form{launch.code_id.c_str(), launch.kernel.c_str(), {n[0], n[1], n[2]}, {n[3], n[4], n[5]}, n[6],
                                       launch.argument_sizes.size(), filled.arguments, launch.argument_sizes.data()};
        visit(&form, context);
    }
    return HIPFIND_OK;
}

// Turns a cell that starts with an address into a tensor map of that address.
void hipfind_invoker::write_map(EncodedMap& encoded, void* cell, const TensorMap& map) {
    const uint64_t address = *static_cast<uint64_t*>(cell);
    if (encoded.state.load(std::memory_order_acquire) == EncodedMap::Ready) {
        std::memcpy(cell, encoded.cell, sizeof encoded.cell);
        return device.load()->aim_map(cell, address);
    }
    device.load()->encode_map(cell, map, address);
    if (auto empty = EncodedMap::Empty; encoded.state.compare_exchange_strong(empty, EncodedMap::Writing)) {
        std::memcpy(encoded.cell, cell, sizeof encoded.cell);
        encoded.state.store(EncodedMap::Ready, std::memory_order_release);
    }
}
