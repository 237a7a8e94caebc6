// What runs hipfind's layers inside an AOTInductor package. It is pasted into the model's C++, after hipfind.h.
//
// The launcher and the kernels are files of the package, which PyTorch's loader unpacks beside the model's library. Like
// the rest of that library, this calls PyTorch only through its stable C interface.
#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

// Unnamed, so that two packages in one process share nothing.
namespace {
namespace hipfind_package {

using Lengths = std::vector<int64_t>;
using torch::stable::Tensor;

// ---- The layers, as contents.py describes them. ----

struct Code { const char *id, *file; };

struct Kernel {
    const char *solver, *invoker_file;
    std::vector<Code> codes;
    bool is_family;
    Lengths sizes;  // where it won
};

struct Convolution {
    Lengths strides, pads, dilations;
    bool transposed;
    Lengths output_pads;
    int64_t groups;
};

// For a layer with open sizes. It is whichever of a convolution and a group norm has groups, or else a Linear layer.
struct PyTorchForm {
    Convolution convolution;
    int64_t norm_groups;
    std::string activation;
};

struct Operand {
    std::string name;
    bool stays_in_place;  // as an output or a slice of a concatenation does
};

struct Number { std::string name; double value; };

template <class Named>
size_t place_of(const std::vector<Named>& list, const std::string& name) {
    return std::find_if(list.begin(), list.end(), [&](const Named& each) { return each.name == name; }) - list.begin();
}

struct Layer {
    std::vector<Operand> operands;
    std::vector<Number> numbers;
    bool channels_last, constant_weights;
    bool has_height_added;  // its problem gives a 1D convolution a height of 1
    std::vector<Kernel> kernels;  // the winner at the example's sizes comes first
    PyTorchForm pytorch;

    double number(const std::string& name, double otherwise = 0) const {
        const size_t place = place_of(numbers, name);
        return place < numbers.size() ? numbers[place].value : otherwise;
    }
};

extern const std::vector<Layer> layers;

using Tensors = std::vector<AtenTensorHandle>;  // one for each of a layer's operands

// ---- The package's files. ----

[[noreturn]] void fail(const std::string& cause) { throw std::runtime_error("hipfind: " + cause); }

std::string path_of(const char* file) {
    Dl_info model;
    if (!dladdr(&layers, &model)) fail("cannot find the model's library");
    const std::string path = model.dli_fname;
    return (path.find('/') == std::string::npos ? "./" : path.substr(0, path.rfind('/') + 1)) + file;
}

std::string read_file(const char* file) {
    std::ifstream stream(path_of(file), std::ios::binary);
    if (!stream) fail("cannot read " + path_of(file) + ", which belongs beside the model's library");
    return {std::istreambuf_iterator<char>(stream), {}};
}

// It is never unloaded, since the kernels that it has queued may outlive the model.
class Launcher {
    void* const library_ = dlopen(path_of("hipfind.launcher").c_str(), RTLD_NOW | RTLD_LOCAL);

    void* find(const char* name) const {
        void* const function = library_ ? dlsym(library_, name) : nullptr;
        if (!function) fail(std::string("cannot load the launcher: ") + dlerror());
        return function;
    }

public:
#define HIPFIND_FUNCTION(name) const decltype(&hipfind_##name) name = reinterpret_cast<decltype(&hipfind_##name)>(find("hipfind_" #name))
    HIPFIND_FUNCTION(last_error);
    HIPFIND_FUNCTION(invoker_create);
    HIPFIND_FUNCTION(invoker_release);
    HIPFIND_FUNCTION(tensor_name);
    HIPFIND_FUNCTION(scalar_name);
    HIPFIND_FUNCTION(scalar_defaults);
    HIPFIND_FUNCTION(workspace_bytes);
    HIPFIND_FUNCTION(launch);
    HIPFIND_FUNCTION(prepares);
    HIPFIND_FUNCTION(prepare);
    HIPFIND_FUNCTION(prepared_workspace_bytes);
    HIPFIND_FUNCTION(prepared_release);
#undef HIPFIND_FUNCTION

    void check(int status) const {
        if (status != HIPFIND_OK) fail(last_error());
    }
};

const Launcher& launcher() {
    static const Launcher loaded;
    return loaded;
}

// ---- Tensors. ----

struct Form {
    int64_t rank, *lengths, *strides;

    explicit Form(AtenTensorHandle tensor) {
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &lengths));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    }

    // Visits the axes from the fastest on, each with the stride that it has in a packed tensor.
    template <class Visit>
    void for_each_packed_stride(bool channels_last, Visit visit) const {
        int64_t inner = 1;
        const auto next = [&](int64_t axis) { visit(axis, inner), inner *= lengths[axis]; };
        const bool has_channels_inside = channels_last && rank > 2;
        if (has_channels_inside) next(1);
        for (int64_t axis = rank - 1; axis >= 0; --axis)
            if (!(has_channels_inside && axis == 1)) next(axis);
    }

    bool is_packed(bool channels_last) const {
        bool is_packed = true;
        for_each_packed_stride(channels_last, [&](int64_t axis, int64_t stride) { is_packed &= lengths[axis] == 1 || strides[axis] == stride; });
        return is_packed;
    }
};

Tensor shared(AtenTensorHandle tensor) {
    AtenTensorHandle another;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &another));
    return Tensor(another);
}

// PyTorch's allocator lets only later work on the same stream have its memory again.
AtenTensorHandle allocate(int64_t rank, const int64_t* lengths, const int64_t* strides, int32_t dtype, AtenTensorHandle on_device_of) {
    int32_t type, index;
    AtenTensorHandle made;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(on_device_of, &type));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(on_device_of, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(rank, lengths, strides, dtype, type, index, &made));
    return made;
}

Tensor packed_copy(AtenTensorHandle tensor, bool channels_last) {
    const Form form(tensor);
    Lengths strides(form.rank);
    int32_t dtype;
    form.for_each_packed_stride(channels_last, [&](int64_t axis, int64_t stride) { strides[axis] = stride; });
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
    Tensor copy(allocate(form.rank, form.lengths, strides.data(), dtype, tensor));
    torch::stable::copy_(copy, shared(tensor));
    return copy;
}

double product(const Lengths& lengths) {
    double product = 1;
    for (const int64_t length : lengths) product *= length;
    return product;
}

size_t aligned(size_t bytes) { return bytes + -bytes % HIPFIND_WORKSPACE_ALIGNMENT; }

// Memory for one launch.
class Scratch {
    torch::aot_inductor::RAIIAtenTensorHandle block_;

public:
    char* start = nullptr;

    Scratch(size_t bytes, AtenTensorHandle on_device_of) {
        if (!bytes) return;
        const int64_t length = bytes + HIPFIND_WORKSPACE_ALIGNMENT, stride = 1;
        void* address;
        block_ = allocate(1, &length, &stride, aoti_torch_dtype_uint8(), on_device_of);
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(block_, &address));
        start = reinterpret_cast<char*>(aligned(reinterpret_cast<uintptr_t>(address)));
    }
};

// ---- PyTorch's own operators, for a call that no kernel of the package takes. ----

template <class... Arguments>
Tensor aten(const std::string& name, const char* overload, const Arguments&... arguments) {
    StableIValue stack[] = {torch::stable::detail::from(arguments)...};
    AOTI_TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(("aten::" + name).c_str(), overload, stack, TORCH_ABI_VERSION));
    return torch::stable::detail::to<Tensor>(stack[0]);
}

// The stable interface cannot pass a scalar to an operator, so this and the slope below take a detour.
Tensor sum_of(const Tensor& left, const Tensor& right) { return torch::stable::subtract(left, right, -1.0); }

Tensor activated(const Layer& layer, const Tensor& y) {
    const std::string& name = layer.pytorch.activation;
    if (name == "none") return y;
    if (name == "leaky_relu") return aten("prelu", "", y, torch::stable::fill_(torch::stable::new_empty(y, {1}), layer.number("slope")));
    if (name == "gelu" || name == "gelu_tanh") return aten("gelu", "", y, std::string(name == "gelu" ? "none" : "tanh"));
    return aten(name, "", y);
}

void run_in_pytorch(const Layer& layer, const Tensors& tensors) {
    const auto has = [&](const char* name) { return place_of(layer.operands, name) < tensors.size(); };
    const auto given = [&](const char* name) { return shared(tensors[place_of(layer.operands, name)]); };
    const std::optional<Tensor> none;
    const auto& [conv, norm_groups, activation] = layer.pytorch;
    if (activation.empty()) fail("a layer was exported for other sizes than it is called with");
    const Tensor x = given("x");
    Tensor result = given("y");
    if (!result.numel()) return;
    Tensor y = norm_groups   ? aten("group_norm", "", torch::stable::to(x, torch::headeronly::ScalarType::Float), norm_groups,
                                    none, none, layer.number("epsilon"), true)
               : conv.groups ? aten("convolution", "", x, given("w"), none, conv.strides, conv.pads, conv.dilations,
                                    conv.transposed, conv.output_pads, conv.groups)
                             : aten("linear", "", x, given("w"), none);
    Lengths per_channel(y.dim() - 1, 1);
    per_channel[0] = y.size(1);
    if (has("scale")) y = aten("mul", "Tensor", y, torch::stable::reshape(given("scale"), per_channel));
    if (has("bias")) y = sum_of(y, torch::stable::reshape(given("bias"), per_channel));
    if (has("residual")) y = sum_of(y, given("residual"));
    torch::stable::copy_(result, activated(layer, y));
}

// ---- Launching. ----

class LoadedKernel {
public:
    const Kernel& kernel;

    LoadedKernel(const Layer& layer, const Kernel& kernel, int device) : kernel(kernel) {
        const std::string json = read_file(kernel.invoker_file);
        std::vector<std::string> contents;
        std::vector<hipfind_code> codes;
        for (const Code& code : kernel.codes) contents.push_back(read_file(code.file));
        for (size_t i = 0; i < contents.size(); ++i) codes.push_back({kernel.codes[i].id, contents[i].data(), contents[i].size()});
        hipfind_invoker* made;
        launcher().check(launcher().invoker_create(json.data(), json.size(), codes.data(), codes.size(), device, &made));
        invoker_.reset(made);
        while (const char* name = launcher().tensor_name(made, places_.size())) {
            places_.push_back(place_of(layer.operands, name));
            if (places_.back() == layer.operands.size()) fail(std::string("a kernel takes the unknown tensor ") + name);
        }
        addresses_.resize(places_.size());
        while (const char* name = launcher().scalar_name(made, scalars_.size()))
            scalars_.push_back(layer.number(name, launcher().scalar_defaults(made)[scalars_.size()]));
        may_prepare_ = layer.constant_weights && launcher().prepares(made);
    }

    bool takes(const Lengths& sizes) const {
        size_t bytes;
        return kernel.is_family ? !launcher().workspace_bytes(invoker_.get(), sizes.data(), sizes.size(), &bytes) : sizes == kernel.sizes;
    }

    // False, with nothing launched, if it cannot take these tensors after all.
    bool launch(const Lengths& sizes, const Tensors& given, void* stream) {
        const Launcher& native = launcher();
        void** const tensors = addresses_.data();
        for (size_t i = 0; i < places_.size(); ++i) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(given[places_[i]], &tensors[i]));
        if (may_prepare_) {  // until that has been done, each launch prepares for itself
            hipfind_prepared* made;
            const int status = native.prepare(invoker_.get(), sizes.data(), sizes.size(), tensors, nullptr, stream, &made);
            prepared_.reset(made);
            may_prepare_ = status == HIPFIND_BAD_ARGUMENT;  // as in a graph capture, which a later call may not be in
        }
        size_t workspace_bytes;
        native.check(prepared_ ? native.prepared_workspace_bytes(prepared_.get(), sizes.data(), sizes.size(), &workspace_bytes)
                               : native.workspace_bytes(invoker_.get(), sizes.data(), sizes.size(), &workspace_bytes));
        const Scratch scratch(workspace_bytes, given[0]);
        const int status =
            native.launch(invoker_.get(), sizes.data(), sizes.size(), tensors, scalars_.data(), scratch.start, prepared_.get(), stream);
        if (status == HIPFIND_MISALIGNED || status == HIPFIND_OUTSIDE_CONDITIONS) return false;
        native.check(status);
        return true;
    }

    bool has_prepared_weights() const { return bool(prepared_); }

private:
    std::unique_ptr<hipfind_invoker, void (*)(hipfind_invoker*)> invoker_{nullptr, launcher().invoker_release};
    std::unique_ptr<hipfind_prepared, void (*)(hipfind_prepared*)> prepared_{nullptr, launcher().prepared_release};
    std::vector<size_t> places_;  // of its tensors among the layer's operands
    std::vector<void*> addresses_;
    std::vector<double> scalars_;
    bool may_prepare_ = false;
};

class LoadedLayer {
public:
    LoadedLayer(const Layer& layer, int device) : layer_(layer) {
        for (const Kernel& kernel : layer.kernels) kernels_.emplace_back(layer, kernel, device);
    }

    void run(std::initializer_list<AtenTensorHandle> given, void* stream) {
        tensors_ = given;
        const Form x(tensors_[x_place_]);
        if (!std::equal(lengths_.begin(), lengths_.end(), x.lengths, x.lengths + x.rank)) choose(x);
        const bool is_ours = chosen_ && ((are_packed() && chosen_->launch(sizes_, tensors_, stream)) || launch_on_copies(stream));
        if (!is_ours) run_in_pytorch(layer_, tensors_);
        static const bool is_traced = std::getenv("HIPFIND_TRACE") && *std::getenv("HIPFIND_TRACE") == '1';
        if (is_traced) trace(is_ours);
    }

private:
    // Inductor lays its own tensors out as asked, but takes the caller's on trust.
    bool are_packed() const {
        for (size_t i = 0; i < tensors_.size(); ++i)
            if (!layer_.operands[i].stays_in_place && !Form(tensors_[i]).is_packed(layer_.channels_last)) return false;
        return true;
    }

    // For inputs with other strides, or at addresses that the kernel cannot take.
    bool launch_on_copies(void* stream) {
        std::vector<Tensor> copies;
        Tensors tensors = tensors_;
        for (size_t i = 0; i < tensors.size(); ++i)
            if (!layer_.operands[i].stays_in_place) tensors[i] = copies.emplace_back(packed_copy(tensors[i], layer_.channels_last)).get();
        return chosen_->launch(sizes_, tensors, stream);
    }

    // The winner at these very sizes, or else the variant that won nearest to them.
    void choose(const Form& x) {
        sizes_ = lengths_ = Lengths(x.lengths, x.lengths + x.rank);
        if (layer_.has_height_added) sizes_.insert(sizes_.begin() + 2, 1);
        chosen_ = nullptr;
        double nearest = INFINITY;
        for (LoadedKernel& each : kernels_) {
            const double scale = product(sizes_) / product(each.kernel.sizes);
            if (scale > 0 && std::max(scale, 1 / scale) < nearest && each.takes(sizes_)) nearest = std::max(scale, 1 / scale), chosen_ = &each;
        }
    }

    void trace(bool is_ours) const {
        std::string lengths, ran = "PyTorch";
        for (const int64_t length : lengths_) lengths += (lengths.empty() ? "" : "x") + std::to_string(length);
        if (is_ours) ran = (chosen_->kernel.is_family ? "the variant " : "the winner ") + std::string(chosen_->kernel.solver);
        if (is_ours && chosen_->has_prepared_weights()) ran += " on prepared weights";
        std::fprintf(stderr, "hipfind: layer %d at %s ran %s\n", int(&layer_ - layers.data()), lengths.c_str(), ran.c_str());
    }

    const Layer& layer_;
    const size_t x_place_ = place_of(layer_.operands, "x");
    std::vector<LoadedKernel> kernels_;
    Tensors tensors_;
    // Of the last call: the lengths of x, its problem's sizes, and the kernel for those.
    Lengths lengths_, sizes_;
    LoadedKernel* chosen_ = nullptr;
};

// AOTInductor has one of these for each instance of the model. An instance has one device, and one caller at a time.
struct ModelKernels : torch::aot_inductor::AOTInductorModelKernelsBase {
    std::vector<LoadedLayer> hipfind;
};

std::vector<LoadedLayer> load_layers(AtenTensorHandle on_device_of) {
    int32_t device;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(on_device_of, &device));
    std::vector<LoadedLayer> loaded;
    loaded.reserve(layers.size());
    for (const Layer& layer : layers) loaded.emplace_back(layer, std::max(device, 0));
    return loaded;
}

}  // namespace hipfind_package

AOTITorchError aoti_torch_hipfind_layer(std::initializer_list<AtenTensorHandle> tensors,
                                        std::vector<hipfind_package::LoadedLayer>& layers, int number, void* stream) {
    if (layers.empty()) layers = hipfind_package::load_layers(*tensors.begin());
    layers[number].run(tensors, stream);
    return AOTI_TORCH_SUCCESS;
}

}  // namespace

// The class in which Inductor keeps a model's kernels thus holds ours too, and frees the prepared weights with the model.
#define AOTInductorModelKernelsBase hipfind_package::ModelKernels
