// A kernel for PyTorch's dispatcher that stands in front of hipfind's Python kernel for the same operator.
//
// The first call of each kind goes to Python, which leaves a recipe: formulas for the tensors to make and for the sizes
// of each problem, with the conditions under which they hold. Python also keeps a table for each route, which says what
// runs at which sizes. Later calls, of new sizes too, only follow those. native.py writes what is read here.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <unordered_map>

#include "formulas.hpp"
#include "hipfind.h"
#include "reader.hpp"
#include "sequence.hpp"

namespace {

using c10::IValue;
using Stack = std::vector<IValue>;
using Arguments = c10::ArrayRef<IValue>;
using Tensors = c10::SmallVector<at::Tensor, 24>;
using Values = c10::SmallVector<int64_t, 512>;

constexpr size_t most_axes = 8, most_names = 48, most_recipes = 8192, most_counts = 1 << 16;
constexpr int64_t none = -1;
using Sizes = std::array<int64_t, most_axes>;  // with zeros after the last

// The launcher's functions, and PyTorch's for the current stream. Those libraries are loaded by Python.
struct Functions {
    decltype(&hipfind_invoker_retain) retain;
    decltype(&hipfind_invoker_release) release;
    decltype(&hipfind_workspace_bytes) workspace_bytes;
    decltype(&hipfind_launch) launch;
    int (*current_stream)(int32_t device, void** stream);
} functions;

Sizes read_sizes(Reader& in) {
    const Numbers given = in.numbers();
    Sizes sizes{};
    std::copy(given.begin(), given.end(), sizes.begin());
    return sizes;
}

// ---- Recipes. The slots are a call's arguments, the items of its lists of tensors or floats, and its new tensors. ----

struct NewTensor {
    int64_t dtype, copy_of, constant_address;
    Numbers lengths, strides;  // places
};

// One problem of a call. Tensors and scalars go by the numbers that Python gives to their names.
struct Part {
    int64_t route, constant_weights;
    Numbers sizes;  // places
    Numbers slot_of, argument_of;
};

// One that no part gives has the slot `none`, and the part `PyTorch` if it is wanted.
struct Result { int64_t slot, part; };

struct Recipe {
    hipfind::Formulas formulas;
    int64_t left_alone;  // for a call that is no problem of hipfind's, the number under which it is counted
    std::vector<NewTensor> tensors;
    std::vector<Part> parts;
    std::vector<Result> results;

    explicit Recipe(Reader in) {
        formulas.inputs = in.number();
        formulas.steps = in.list<hipfind::Step>([&] { return hipfind::Step{hipfind::Operator(in.number()), in.number(), in.number()}; });
        formulas.conditions = in.numbers();
        left_alone = in.number();
        tensors = in.list<NewTensor>([&] { return NewTensor{in.number(), in.number(), in.number(), in.numbers(), in.numbers()}; });
        parts = in.list<Part>([&] { return Part{in.number(), in.number(), in.numbers(), in.numbers(), in.numbers()}; });
        results = in.list<Result>([&] { return Result{in.number(), in.number()}; });
    }
};

// ---- Routes. ----

struct Kernel {
    std::shared_ptr<hipfind_invoker> invoker;
    int64_t prepares;
    Numbers tensors, is_written, scalars;
    std::vector<double> defaults;

    explicit Kernel(Reader& in) {
        auto* const given = reinterpret_cast<hipfind_invoker*>(in.number());
        functions.retain(given);
        invoker.reset(given, functions.release);
        prepares = in.number();
        tensors = in.numbers(), is_written = in.numbers(), scalars = in.numbers();
        defaults = in.list<double>([&] { return in.real(); });
    }
};

// A choice is a kernel's number, or one of these.
enum : int64_t { PyTorch = -1, Python = -2 };

struct Variant { int64_t kernel, choice; double elements; };

struct Route {
    std::vector<Kernel> kernels;
    std::map<Sizes, int64_t> by_sizes;
    std::vector<Variant> variants;
    int64_t otherwise;

    explicit Route(Reader in) {
        kernels = in.list<Kernel>([&] { return Kernel(in); });
        for (int64_t count = in.number(); count; --count) {
            const Sizes sizes = read_sizes(in);
            by_sizes[sizes] = in.number();
        }
        variants = in.list<Variant>([&] { return Variant{in.number(), in.number(), in.real()}; });
        otherwise = in.number();
    }

    // Of the variants that fit, the one that won nearest to these sizes decides.
    int64_t choose(const Sizes& sizes, size_t rank) const {
        if (const auto found = by_sizes.find(sizes); found != by_sizes.end()) return found->second;
        double elements = 1, nearest = INFINITY;
        for (size_t axis = 0; axis < rank; ++axis) elements *= sizes[axis];
        int64_t choice = otherwise;
        for (const Variant& variant : variants) {
            const double distance = std::max(elements / variant.elements, variant.elements / elements);
            size_t bytes;
            if (distance < nearest && !functions.workspace_bytes(kernels[variant.kernel].invoker.get(), sizes.data(), rank, &bytes))
                nearest = distance, choice = variant.choice;
        }
        return choice;
    }
};

// ---- What all calls share. ----

struct Counted {
    int64_t route, is_ours;
    Sizes sizes;
    auto operator<=>(const Counted&) const = default;
};

// The times are the host's, in calls that PyTorch ran.
struct Count { int64_t calls, first_ns, total_ns; };

using Recipes = std::vector<std::shared_ptr<const Recipe>>;

struct Shared {
    std::mutex lock;
    std::unordered_map<std::string, std::shared_ptr<const Recipes>> recipes;
    size_t recipe_count = 0;
    std::unordered_map<int64_t, std::shared_ptr<const Route>> routes;
    std::map<std::pair<const void*, const void*>, const hipfind_prepared*> prepared;  // by invoker and weights
    std::map<Counted, Count> counts;
    std::unordered_map<std::string, std::shared_ptr<const Sequence>> sequences;  // by their text
};

Shared* shared = new Shared;
std::atomic<int64_t> eager_session;  // 0 while eager mode is off
std::atomic<bool> python_is_wanted;
thread_local const std::string* key_without_recipe;
thread_local bool is_in_compiled_operation;  // what PyTorch runs in its place is no problem of its own

// Gives a variable a value until the end of the scope.
template <class Value>
struct Scoped {
    Value& variable;
    const Value outer;
    Scoped(Value& variable, Value value) : variable(variable), outer(std::exchange(variable, value)) {}
    ~Scoped() { variable = outer; }
};

template <class Map, class Key>
typename Map::mapped_type look_up(const Map& map, const Key& key) {
    const std::lock_guard<std::mutex> alone(shared->lock);
    const auto found = map.find(key);
    return found == map.end() ? nullptr : found->second;
}

void count(const Counted& counted, int64_t host_ns) {
    const std::lock_guard<std::mutex> alone(shared->lock);
    if (shared->counts.size() >= most_counts) return;
    Count& count = shared->counts.try_emplace(counted, Count{0, host_ns, 0}).first->second;
    ++count.calls, count.total_ns += host_ns;
}

// ---- One call. ----

void append(std::string& key, int64_t number) { key.append(reinterpret_cast<const char*>(&number), sizeof number); }

// PyTorch's settings that change the problem or the terms of its find.
void append_settings(std::string& key) {
    const at::Context& context = at::globalContext();
    key += {char(context.deterministicAlgorithms()), char(context.deterministicCuDNN()), char(context.userEnabledCuDNN()),
            char(context.benchmarkCuDNN()), char(context.userEnabledMkldnn()),
            char(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)),
            char(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)),
            char(context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV))};
}

// What is to be launched for one part.
struct Chosen {
    std::shared_ptr<const Route> route;
    const Kernel* kernel = nullptr;
    Sizes sizes{};
};

class Launching {
public:
    Launching(const Recipe& recipe, Arguments arguments, const Values& values) : recipe(recipe), arguments(arguments), values(values) {
        for (const IValue& argument : arguments) slots.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
        device = std::find_if(slots.begin(), slots.end(), [](const at::Tensor& each) { return each.defined(); })->device();
        slots.resize(arguments.size() + recipe.tensors.size());
        on_device.reset_device(device);
    }

    const at::Tensor& tensor(int64_t slot) {
        if (!slots[slot].defined()) {
            const NewTensor& made = recipe.tensors[slot - arguments.size()];
            const auto options = at::TensorOptions(device).dtype(c10::ScalarType(made.dtype));
            slots[slot] = at::empty_strided(values_at(made.lengths), values_at(made.strides), options);
            if (made.copy_of != none) slots[slot].copy_(tensor(made.copy_of));
        }
        return slots[slot];
    }

    // False if Python must take the call: it knows what to do about each failure.
    bool launch(const Part& part, const Chosen& chosen) try {
        const Kernel& kernel = *chosen.kernel;
        void* addresses[most_names];
        double scalars[most_names];
        for (size_t i = 0; i < kernel.tensors.size(); ++i) addresses[i] = address(part.slot_of[kernel.tensors[i]], kernel.is_written[i]);
        for (size_t i = 0; i < kernel.scalars.size(); ++i) {
            const int64_t argument = part.argument_of[kernel.scalars[i]];
            scalars[i] = argument == none ? kernel.defaults[i] : arguments[argument].toDouble();
        }
        const hipfind_prepared* prepared = nullptr;
        if (part.constant_weights != none && kernel.prepares)
            if (!(prepared = look_up(shared->prepared, std::pair(kernel.invoker.get(), address(part.constant_weights, false))))) return false;
        size_t bytes = 0;
        void *workspace = nullptr, *stream = nullptr;
        if (functions.workspace_bytes(kernel.invoker.get(), chosen.sizes.data(), part.sizes.size(), &bytes)) return false;
        at::Tensor block;
        if (bytes) {
            block = at::empty_strided({int64_t(bytes + HIPFIND_WORKSPACE_ALIGNMENT)}, {1}, at::TensorOptions(device).dtype(at::kByte));
            const auto start = reinterpret_cast<uintptr_t>(block.mutable_data_ptr());
            workspace = reinterpret_cast<void*>(start + -start % HIPFIND_WORKSPACE_ALIGNMENT);
        }
        if (!device.is_cpu() && functions.current_stream(device.index(), &stream)) return false;
        return !functions.launch(kernel.invoker.get(), chosen.sizes.data(), part.sizes.size(), addresses, scalars, workspace, prepared, stream);
    } catch (const c10::OutOfMemoryError&) {
        return false;
    }

private:
    const Recipe& recipe;
    const Arguments arguments;
    const Values& values;
    Tensors slots;
    c10::Device device = c10::kCPU;
    c10::OptionalDeviceGuard on_device;

    c10::SmallVector<int64_t, most_axes> values_at(const Numbers& places) const {
        c10::SmallVector<int64_t, most_axes> result;
        for (const int64_t place : places) result.push_back(values[place]);
        return result;
    }

    // Reading must not end the sharing of a lazily copied tensor, and writing must.
    void* address(int64_t slot, bool is_written) {
        if (slot >= int64_t(arguments.size()))
            if (const int64_t constant = recipe.tensors[slot - arguments.size()].constant_address) return reinterpret_cast<void*>(constant);
        return is_written ? tensor(slot).mutable_data_ptr() : const_cast<void*>(tensor(slot).const_data_ptr());
    }
};

// One operator, for one dispatch key. It is never freed, since another thread may be inside it.
struct Hook {
    c10::OperatorHandle handle;
    c10::DispatchKey dispatch_key;
    bool is_eager;         // false for an operator of compiled graphs, which names its session
    bool takes_reserve;    // cuDNN's backward batchnorm, which Python must see after a forward pass of ours
    uint64_t weights, open_integers;  // one bit for each argument
    std::optional<c10::SafeKernelFunction> pytorch, python;
    std::optional<c10::RegistrationHandleRAII> registration;

    void call(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
        const Arguments arguments = Arguments(*stack).slice(stack->size() - op.schema().arguments().size());
        const int64_t session = is_eager ? eager_session.load(std::memory_order_relaxed) : none;
        const bool pytorch_can = !takes_reserve || arguments.back().toTensor().numel() || arguments[0].toTensor().is_contiguous();
        if (!session || is_in_compiled_operation || c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer))
            return pytorch_can && ran_pytorch(op, keys, stack) ? void() : python->callBoxed(op, keys, stack);

        const Scoped inside(is_in_compiled_operation, !is_eager);
        std::string key;
        Values values;
        const std::string* unknown = nullptr;
        const Stack with_items = is_eager ? Stack() : by_slot(arguments);
        const Arguments given = is_eager ? arguments : Arguments(with_items);
        if (!python_is_wanted.load(std::memory_order_relaxed) && describe(session, given, key, values)) {
            const auto recipe = find_recipe(key, values);
            if (recipe && follow(*recipe, values, pytorch_can, op, keys, given, stack)) return;
            if (!recipe) unknown = &key;
        }
        const Scoped wanting(key_without_recipe, unknown);
        python->callBoxed(op, keys, stack);
    }

    // Only the operators of compiled graphs have such lists.
    static Stack by_slot(Arguments arguments) {
        Stack slots;
        slots.reserve(2 * arguments.size());
        slots.assign(arguments.begin(), arguments.end());
        for (const IValue& each : arguments)
            if (each.isTensorList() || each.isDoubleList()) slots.insert(slots.end(), each.toListRef().begin(), each.toListRef().end());
        return slots;
    }

    // False if that kernel was another library's, which has since taken it back. Python then finds the one below it.
    bool ran_pytorch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const try {
        pytorch->callBoxed(op, keys, stack);
        return true;
    } catch (const c10::Error& error) {
        if (!error.msg().starts_with("SafeKernelFunction has been invalidated")) throw;
        return false;
    }

    // The key has what must be equal, and `inputs` what the formulas read. False for a call that it cannot describe.
    bool describe(int64_t session, Arguments arguments, std::string& key, Values& inputs) const {
        key.reserve(256);
        append(key, reinterpret_cast<int64_t>(this));
        append(key, session);
        append_settings(key);
        for (size_t i = 0; i < arguments.size(); ++i) {
            const IValue& value = arguments[i];
            if (value.isTensor() && value.toTensor().defined()) {
                const at::Tensor& tensor = value.toTensor();
                constexpr c10::DispatchKeySet unusual({c10::DispatchKey::Python, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor});
                if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.key_set().has_any(unusual) || tensor.dim() > most_axes)
                    return false;
                key += {'t', char(tensor.scalar_type()), char(tensor.device().type()), char(tensor.device().index()), char(tensor.dim())};
                if (weights >> i & 1)
                    for (const int64_t length : tensor.sizes()) append(key, length);
                inputs.append(tensor.sizes().begin(), tensor.sizes().end());
                inputs.append(tensor.strides().begin(), tensor.strides().end());
            } else if (value.isInt() && open_integers >> i & 1) {
                key += 'o';
                inputs.push_back(value.toInt());
            } else if (!append_option(key, value)) {
                return false;
            }
        }
        return true;
    }

    static bool append_option(std::string& key, const IValue& value) {
        if (value.isList()) {
            key += '[';
            for (const IValue& item : value.toListRef())
                if (!append_option(key, item)) return false;
            key += ']';
        } else if (value.isInt() || value.isBool()) {
            key += 'i';
            append(key, value.isInt() ? value.toInt() : int64_t(value.toBool()));
        } else if (value.isString()) {
            key += 's' + value.toStringRef() + '\0';
        } else {
            key += value.isDouble() ? 'd' : 'n';
            return value.isDouble() || value.isNone() || value.isTensor();
        }
        return true;
    }

    static std::shared_ptr<const Recipe> find_recipe(const std::string& key, Values& values) {
        if (const auto recipes = look_up(shared->recipes, key))
            for (const auto& recipe : *recipes) {
                values.resize(recipe->formulas.places());
                if (recipe->formulas.evaluate(values.data())) return recipe;
            }
        return nullptr;
    }

    bool follow(const Recipe& recipe, const Values& values, bool pytorch_can, const c10::OperatorHandle& op,
                c10::DispatchKeySet keys, Arguments arguments, Stack* stack) const {
        c10::SmallVector<Chosen, 2> chosen;
        bool has_ours = false, has_theirs = recipe.parts.empty();
        for (const Part& part : recipe.parts) {
            Chosen& each = chosen.emplace_back(Chosen{look_up(shared->routes, part.route)});
            for (size_t axis = 0; axis < part.sizes.size(); ++axis) each.sizes[axis] = values[part.sizes[axis]];
            const int64_t choice = each.route ? each.route->choose(each.sizes, part.sizes.size()) : Python;
            if (choice == Python) return false;
            if (choice != PyTorch) each.kernel = &each.route->kernels[choice];
            (each.kernel ? has_ours : has_theirs) = true;
        }
        if (has_theirs && !pytorch_can) return false;

        Tensors results;
        c10::SmallVector<bool, 4> left;
        if (has_ours) {
            Launching launching(recipe, arguments, values);
            for (size_t i = 0; i < chosen.size(); ++i)
                if (chosen[i].kernel && !launching.launch(recipe.parts[i], chosen[i])) return false;
            for (const Result& result : recipe.results) {
                left.push_back(result.part == PyTorch || (result.slot != none && !chosen[result.part].kernel));
                results.push_back(left.back() || result.slot == none ? at::Tensor() : launching.tensor(result.slot));
            }
        }
        const size_t first = stack->size() - op.schema().arguments().size();
        int64_t host_ns = 0;
        if (!has_ours || std::count(left.begin(), left.end(), true)) {
            // An operator that can leave some results to PyTorch ends its arguments with the mask of the wanted ones.
            const IValue asked = stack->back();
            if (has_ours) stack->back() = c10::List<bool>(c10::ArrayRef<bool>(left));
            const auto began = std::chrono::steady_clock::now();
            if (!ran_pytorch(op, keys, stack)) {
                stack->back() = asked;
                return false;
            }
            host_ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
        }
        if (has_ours) stack->resize(first + results.size());
        for (size_t i = 0; i < results.size(); ++i)
            if (!left[i]) (*stack)[first + i] = std::move(results[i]);

        if (recipe.left_alone) count({recipe.left_alone}, 0);
        for (size_t i = 0; i < chosen.size(); ++i)
            count({recipe.parts[i].route, chosen[i].kernel != nullptr, chosen[i].sizes}, has_ours ? host_ns : host_ns / chosen.size());
        return true;
    }
};

// hipfind::sequence. Python runs one that it has not described yet.
void run_sequence(const Hook& hook, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto sequence = look_up(shared->sequences, stack->back().toStringRef());
    if (!sequence) return hook.python->callBoxed(op, keys, stack);
    stack->pop_back();
    std::vector<at::Tensor> inputs = torch::jit::pop(*stack).toTensorVector();
    if (op.schema().overload_name().empty()) return void(stack->emplace_back(sequence->run(keys, std::move(inputs))));
    // One that writes takes those tensors first, and has a fixed count of results.
    const std::vector<at::Tensor> written = torch::jit::pop(*stack).toTensorVector();
    inputs.insert(inputs.begin(), written.begin(), written.end());
    const c10::List<at::Tensor> results = sequence->run(keys, std::move(inputs));
    for (size_t i = 0; i < op.schema().returns().size(); ++i) stack->emplace_back(i < results.size() ? results.get(i) : at::Tensor());
}

// The dispatcher owns this.
struct Forwarder : c10::OperatorKernel {
    const Hook* hook;
    const bool is_sequence;
    explicit Forwarder(const Hook* hook) : hook(hook), is_sequence(hook->handle.operator_name().name == "hipfind::sequence") {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
        is_sequence ? run_sequence(*hook, op, keys, stack) : hook->call(op, keys, stack);
    }
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Call it before the Python kernel is registered, while the operator still has PyTorch's.
void* new_hook(const char* name, const char* overload, const char* key, const int64_t* facts) {
    Reader in{facts};
    auto* hook = new Hook{c10::Dispatcher::singleton().findSchemaOrThrow(name, overload), c10::parseDispatchKey(key),
                          bool(in.number()), bool(in.number()), uint64_t(in.number()), uint64_t(in.number())};
    hook->pytorch = hook->handle.getComputedKernelForDispatchKey(hook->dispatch_key);
    return hook;
}

void install(void* given) {
    auto* hook = static_cast<Hook*>(given);
    hook->python = hook->handle.getComputedKernelForDispatchKey(hook->dispatch_key);
    struct : c10::WarningHandler { void process(const c10::Warning&) override {} } about_overriding;
    const c10::WarningUtils::WarningHandlerGuard quiet(&about_overriding);
    hook->registration = c10::Dispatcher::singleton().registerImpl(
        hook->handle.operator_name(), hook->dispatch_key,
        c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::make_unique<Forwarder>(hook))),
        std::nullopt, nullptr, "hipfind");
}

void uninstall(void* hook) { static_cast<Hook*>(hook)->registration.reset(); }

void set_functions(const int64_t* addresses) { std::memcpy(&functions, addresses, sizeof functions); }
void set_session(int64_t number) { eager_session = number; }
void want_python(int64_t is_wanted) { python_is_wanted = is_wanted; }

int64_t wants_recipe() { return key_without_recipe != nullptr; }

// For the call that this thread is in.
void keep_recipe(const int64_t* numbers) {
    const auto recipe = std::make_shared<const Recipe>(Reader{numbers});
    const std::lock_guard<std::mutex> alone(shared->lock);
    if (++shared->recipe_count > most_recipes) shared->recipes.clear(), shared->recipe_count = 1;
    auto& held = shared->recipes[*key_without_recipe];
    auto recipes = held ? std::make_shared<Recipes>(*held) : std::make_shared<Recipes>();
    recipes->push_back(recipe);
    held = recipes;
    key_without_recipe = nullptr;
}

void keep_sequence(const char* text, const int64_t* numbers) {
    auto sequence = std::make_shared<const Sequence>(Reader{numbers});
    const std::lock_guard<std::mutex> alone(shared->lock);
    shared->sequences[text].swap(sequence);
}

void forget_recipes() {
    const std::lock_guard<std::mutex> alone(shared->lock);
    shared->recipes.clear(), shared->recipe_count = 0;
}

// Without a table, every call of the route goes to Python.
void set_route(int64_t number, const int64_t* table) {
    auto route = table ? std::make_shared<const Route>(Reader{table}) : nullptr;
    const std::lock_guard<std::mutex> alone(shared->lock);
    if (table) shared->routes[number].swap(route);
    else shared->routes.erase(number);
}

void set_prepared(const void* invoker, const void* weights, const hipfind_prepared* prepared) {
    const std::lock_guard<std::mutex> alone(shared->lock);
    if (prepared) shared->prepared[{invoker, weights}] = prepared;
    else shared->prepared.erase({invoker, weights});
}

// Moves up to `room` counts to `records`, each as a Counted and then a Count. Returns how many.
int64_t take_counts(char* records, int64_t room) {
    const std::lock_guard<std::mutex> alone(shared->lock);
    int64_t taken = 0;
    for (auto each = shared->counts.begin(); taken < room && each != shared->counts.end(); each = shared->counts.erase(each), ++taken) {
        std::memcpy(records, &each->first, sizeof(Counted));
        std::memcpy(records + sizeof(Counted), &each->second, sizeof(Count));
        records += sizeof(Counted) + sizeof(Count);
    }
    return taken;
}

// The parent's lock may have been held.
void start_after_fork() { shared = new Shared, python_is_wanted = false; }
}
#pragma GCC visibility pop
