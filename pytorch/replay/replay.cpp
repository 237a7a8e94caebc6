// A kernel for PyTorch's dispatcher that stands in front of hipfind's Python kernel for the same operator.
//
// The first call of each form goes to Python, which may leave a script: the tensors to allocate, where their addresses
// go, and the launches. Later calls of that form only follow the script. library.py mirrors the structs.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <mutex>
#include <unordered_map>

namespace {

using c10::IValue;
using Stack = std::vector<IValue>;
constexpr int most_axes = 8;
constexpr size_t most_scripts = 20000;

template <class Item>
struct Span {
    const Item* items;
    int64_t count;
    const Item* begin() const { return items; }
    const Item* end() const { return items + count; }
};

// A slot is one of the call's arguments or, counting on from those, one of the script's new tensors.
struct NewTensor { int64_t dtype, copy_of, rank, lengths[most_axes], strides[most_axes]; };

// Where a launch reads an address. For a tensor map, `aim` puts it there.
struct Place {
    uint64_t* cell;
    int (*aim)(void* cell, void* address);
    int64_t slot, offset, alignment, rounds_up;
};

// Where a launch reads one of the call's floating-point arguments. Their values are no part of a form.
struct Scalar {
    void* cell;
    int64_t argument, bytes;
};

// cuLaunchKernel and hipModuleLaunchKernel have the same parameters.
struct Launch {
    int (*start)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
    void *function, **params;
    int64_t sizes[7];
};

enum Runner : int64_t { Python, PyTorch, Launches };
enum Result : int64_t { Nothing = -1, FromPyTorch = -2 };

struct Script {
    Runner runner;
    int (*current_stream)(int32_t device, void** stream);
    Span<NewTensor> tensors;
    Span<Place> places;
    Span<Scalar> scalars;
    Span<Launch> launches;
    Span<int64_t> results;
    Span<int64_t*> counters;
};

// The lock also keeps two threads from writing one script's cells.
struct Scripts {
    std::mutex lock;
    std::unordered_map<std::string, const Script*> by_form;
};

Scripts* scripts = new Scripts;
thread_local const std::string* unknown_form;

void append(std::string& form, const void* bytes, size_t count) { form.append(static_cast<const char*>(bytes), count); }
void append(std::string& form, int64_t number) { append(form, &number, sizeof number); }

// False for a value that it cannot describe.
bool append(std::string& form, const IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
        const at::Tensor& tensor = value.toTensor();
        if (tensor.layout() != at::kStrided || tensor.is_nested()) return false;
        form += {'t', char(tensor.scalar_type()), char(tensor.device().type()), char(tensor.device().index()), char(tensor.dim())};
        append(form, tensor.sizes().data(), 8 * tensor.dim());
        append(form, tensor.strides().data(), 8 * tensor.dim());
    } else if (value.isList()) {
        form += '[';
        for (const IValue& item : value.toListRef())
            if (!append(form, item)) return false;
        form += ']';
    } else if (value.isInt() || value.isBool()) {
        form += 'i';
        append(form, value.isInt() ? value.toInt() : int64_t(value.toBool()));
    } else if (value.isDouble()) {
        form += 'd';
    } else if (value.isString()) {
        form += 's' + value.toStringRef() + '\0';
    } else {
        form += 'n';
        return value.isNone() || value.isTensor();
    }
    return true;
}

// PyTorch's settings that change the problem or the terms of its find.
void append_settings(std::string& form) {
    const at::Context& context = at::globalContext();
    form += char(context.deterministicAlgorithms() + 2 * context.deterministicCuDNN() + 4 * context.userEnabledCuDNN());
    form += char(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV));
    form += char(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL));
    form += char(context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV));
}

// Adds the new tensors and launches. False if Python must take the call: it knows what to do about each failure.
bool launch(const Script& script, c10::ArrayRef<IValue> given, c10::SmallVector<at::Tensor, 24>& slots) {
    const c10::Device device = slots[0].device();
    const c10::DeviceGuard on_device(device);
    const int64_t arguments = slots.size();
    try {
        for (const NewTensor& each : script.tensors) {
            const auto options = at::TensorOptions(device).dtype(c10::ScalarType(each.dtype));
            slots.push_back(at::empty_strided({each.lengths, size_t(each.rank)}, {each.strides, size_t(each.rank)}, options));
            if (each.copy_of >= 0 && each.copy_of < arguments) slots.back().copy_(slots[each.copy_of]);
        }
    } catch (const c10::OutOfMemoryError&) {
        return false;
    }
    void* stream = nullptr;
    if (script.current_stream && script.current_stream(device.index(), &stream)) return false;
    {
        const std::lock_guard<std::mutex> alone(scripts->lock);
        for (const Place& place : script.places) {
            uint64_t address = reinterpret_cast<uint64_t>(slots[place.slot].const_data_ptr());
            if (place.rounds_up) address += -address % place.alignment;
            if (address % place.alignment) return false;
            if (!place.aim) *place.cell = address + place.offset;
            else if (place.aim(place.cell, reinterpret_cast<void*>(address + place.offset))) return false;
        }
        for (const Scalar& each : script.scalars) {
            if (each.bytes == 4) *static_cast<float*>(each.cell) = given[each.argument].toDouble();
            else *static_cast<double*>(each.cell) = given[each.argument].toDouble();
        }
        for (const Launch& each : script.launches) {
            const int64_t* n = each.sizes;
            if (each.start(each.function, n[0], n[1], n[2], n[3], n[4], n[5], n[6], stream, each.params, nullptr)) return false;
        }
    }
    for (int64_t i = 0; i < script.tensors.count; ++i)
        if (const int64_t source = script.tensors.items[i].copy_of; source >= arguments) slots[arguments + i].copy_(slots[source]);
    return true;
}

struct Replayer {
    const c10::OperatorHandle handle;
    const c10::DispatchKey key;
    std::optional<c10::SafeKernelFunction> pytorch, python;
    std::optional<c10::RegistrationHandleRAII> registration;

    Replayer(c10::OperatorHandle handle, c10::DispatchKey key) : handle(handle), key(key) {}

    void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        const size_t count = op.schema().arguments().size();
        const c10::ArrayRef<IValue> arguments(stack->data() + stack->size() - count, count);
        std::string form;
        form.reserve(512);
        append(form, reinterpret_cast<int64_t>(this));
        append_settings(form);
        bool is_described = true;
        for (const IValue& argument : arguments) is_described &= append(form, argument);
        const Script* script = nullptr;
        {
            const std::lock_guard<std::mutex> alone(scripts->lock);
            if (const auto found = scripts->by_form.find(form); found != scripts->by_form.end()) script = found->second;
        }
        if (is_described && script && follow(*script, op, keys, arguments, stack)) {
            for (int64_t* counter : script->counters) __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED);
            return;
        }
        struct Restore { const std::string* outer; ~Restore() { unknown_form = outer; } } restore{unknown_form};
        unknown_form = is_described && !script ? &form : nullptr;
        python->callBoxed(op, keys, stack);
    }

    bool follow(const Script& script, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                c10::ArrayRef<IValue> arguments, Stack* stack) {
        if (script.runner == PyTorch) pytorch->callBoxed(op, keys, stack);
        if (script.runner != Launches) return script.runner == PyTorch;
        c10::SmallVector<at::Tensor, 24> slots;
        for (const IValue& argument : arguments) slots.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
        if (!launch(script, arguments, slots)) return false;

        // An operator that leaves some results to PyTorch ends its arguments with the mask of those that are wanted.
        const size_t first = stack->size() - arguments.size();
        if (std::count(script.results.begin(), script.results.end(), FromPyTorch)) {
            c10::List<bool> wanted;
            for (const int64_t result : script.results) wanted.push_back(result == FromPyTorch);
            stack->back() = wanted;
            pytorch->callBoxed(op, keys, stack);
        }
        stack->resize(first + script.results.count);
        for (int64_t i = 0; i < script.results.count; ++i)
            if (const int64_t result = script.results.items[i]; result != FromPyTorch)
                (*stack)[first + i] = result == Nothing ? at::Tensor() : slots[result];
        return true;
    }
};

// The dispatcher owns this. A replayer is never freed, since another thread may be inside it.
struct Forwarder : c10::OperatorKernel {
    Replayer* replayer;
    explicit Forwarder(Replayer* replayer) : replayer(replayer) {}
    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) { replayer->call(op, keys, stack); }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Call it before the Python kernel is registered, while the operator still has PyTorch's.
void* new_replayer(const char* name, const char* overload, const char* key) {
    auto* replayer = new Replayer(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), c10::parseDispatchKey(key));
    replayer->pytorch = replayer->handle.getComputedKernelForDispatchKey(replayer->key);
    return replayer;
}

void install(void* given) {
    auto* replayer = static_cast<Replayer*>(given);
    replayer->python = replayer->handle.getComputedKernelForDispatchKey(replayer->key);
    struct : c10::WarningHandler { void process(const c10::Warning&) override {} } about_overriding;
    const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
    replayer->registration = c10::Dispatcher::singleton().registerImpl(
        replayer->handle.operator_name(), replayer->key,
        c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::make_unique<Forwarder>(replayer))),
        std::nullopt, nullptr, "hipfind's replayer");
}

void uninstall(void* replayer) { static_cast<Replayer*>(replayer)->registration.reset(); }

bool wants_script() { return unknown_form; }

// For the call that this thread is in. The script's memory must stay.
void keep_script(const Script* script) {
    const std::lock_guard<std::mutex> alone(scripts->lock);
    if (scripts->by_form.size() >= most_scripts) scripts->by_form.clear();
    scripts->by_form[*unknown_form] = script;
}

void forget_scripts() {
    const std::lock_guard<std::mutex> alone(scripts->lock);
    scripts->by_form.clear();
}

// The parent's lock may have been held.
void start_after_fork() { scripts = new Scripts; }
}
#pragma GCC visibility pop
