// What runs hipfind's layers inside an AOTInductor package. It is pasted into the model's C++, after hipfind.h.
//
// The launcher and the kernels are files of the package, which PyTorch's loader unpacks beside the model's library. Like
// the rest of that library, this calls PyTorch only through its stable C interface.
#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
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

struct GroupNorm { int64_t groups; double epsilon; };

// It is whichever of the convolution and the group norm has groups. If neither has, it is a Linear layer on a matrix.
struct Layer {
    Convolution convolution;
    GroupNorm norm;
    std::string activation;
    double slope;
    bool channels_last, constant_weights;
    bool is_sliced;  // x is some channels of a buffer that Inductor made for a concatenation
    std::vector<Kernel> kernels;  // the winner at the example's sizes comes first
};

extern const std::vector<Layer> layers;

enum Operand { X, W, Scale, Bias, Residual, Y, SavedMean, SavedInverse, operand_count };
constexpr const char* operand_names[operand_count] = {"x", "w", "scale", "bias", "residual", "y", "saved_mean", "saved_inv_variance"};
using Operands = std::array<AtenTensorHandle, Y + 1>;  // null for one that the layer lacks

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

    bool is_packed(bool channels_last) const {
        int64_t inner = 1;
        const auto comes_next = [&](int64_t axis) {
            const bool is_in_place = lengths[axis] == 1 || strides[axis] == inner;
            inner *= lengths[axis];
            return is_in_place;
        };
        const bool has_channels_inside = channels_last && rank > 2;
        if (has_channels_inside && !comes_next(1)) return false;
        for (int64_t axis = rank - 1; axis >= 0; --axis)
            if (!(has_channels_inside && axis == 1) && !comes_next(axis)) return false;
        return true;
    }
};

double product(const Lengths& lengths) {
    double product = 1;
    for (const int64_t length : lengths) product *= length;
    return product;
}

size_t aligned(size_t bytes) { return bytes + -bytes % HIPFIND_WORKSPACE_ALIGNMENT; }

// Memory for one launch. PyTorch's allocator lets only later work on the same stream have it again.
class Scratch {
    torch::aot_inductor::RAIIAtenTensorHandle block_;

public:
    char* start = nullptr;

    Scratch(size_t bytes, AtenTensorHandle on_device_of) {
        if (!bytes) return;
        const int64_t length = bytes + HIPFIND_WORKSPACE_ALIGNMENT, stride = 1;
        int32_t type, index;
        AtenTensorHandle made;
        void* address;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(on_device_of, &type));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(on_device_of, &index));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(1, &length, &stride, aoti_torch_dtype_uint8(), type, index, &made));
        block_ = made;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(made, &address));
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

Tensor shared(AtenTensorHandle tensor) {
    AtenTensorHandle another;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &another));
    return Tensor(another);
}

// The stable interface cannot pass a scalar to an operator, so this and the slope below take a detour.
Tensor sum_of(const Tensor& left, const Tensor& right) { return torch::stable::subtract(left, right, -1.0); }

Tensor activated(const Layer& layer, const Tensor& y) {
    const std::string& name = layer.activation;
    if (name == "none") return y;
    if (name == "leaky_relu") return aten("prelu", "", y, torch::stable::fill_(torch::stable::new_empty(y, {1}), layer.slope));
    if (name == "gelu" || name == "gelu_tanh") return aten("gelu", "", y, std::string(name == "gelu" ? "none" : "tanh"));
    return aten(name, "", y);
}

void run_in_pytorch(const Layer& layer, const Operands& operands) {
    const std::optional<Tensor> none;
    const Convolution& conv = layer.convolution;
    const Tensor x = shared(operands[X]);
    Tensor result = shared(operands[Y]);
    if (!result.numel()) return;
    Tensor y = layer.norm.groups ? aten("group_norm", "", torch::stable::to(x, torch::headeronly::ScalarType::Float),
                                        layer.norm.groups, none, none, layer.norm.epsilon, true)
               : conv.groups     ? aten("convolution", "", x, shared(operands[W]), none, conv.strides, conv.pads, conv.dilations,
                                        conv.transposed, conv.output_pads, conv.groups)
                                 : aten("linear", "", x, shared(operands[W]), none);
    Lengths per_channel(y.dim() - 1, 1);
    per_channel[0] = y.size(1);
    if (operands[Scale]) y = aten("mul", "Tensor", y, torch::stable::reshape(shared(operands[Scale]), per_channel));
    if (operands[Bias]) y = sum_of(y, torch::stable::reshape(shared(operands[Bias]), per_channel));
    if (operands[Residual]) y = sum_of(y, shared(operands[Residual]));
    torch::stable::copy_(result, activated(layer, y));
}

// ---- Launching. ----

class LoadedKernel {
public:
    const Kernel& kernel;

    LoadedKernel(const Layer& layer, const Kernel& kernel, int device) : kernel(kernel), norm_groups_(layer.norm.groups) {
        const std::string json = read_file(kernel.invoker_file);
        std::vector<std::string> contents;
        std::vector<hipfind_code> codes;
        for (const Code& code : kernel.codes) contents.push_back(read_file(code.file));
        for (size_t i = 0; i < contents.size(); ++i) codes.push_back({kernel.codes[i].id, contents[i].data(), contents[i].size()});
        hipfind_invoker* made;
        launcher().check(launcher().invoker_create(json.data(), json.size(), codes.data(), codes.size(), device, &made));
        invoker_.reset(made);
        while (const char* name = launcher().tensor_name(made, operands_.size())) {
            const auto known = std::find(operand_names, operand_names + operand_count, std::string(name));
            if (known == operand_names + operand_count) fail(std::string("a kernel takes the unknown tensor ") + name);
            operands_.push_back(Operand(known - operand_names));
        }
        while (const char* name = launcher().scalar_name(made, scalars_.size())) {
            const std::string scalar = name;
            const double otherwise = launcher().scalar_defaults(made)[scalars_.size()];
            scalars_.push_back(scalar == "slope" ? layer.slope : scalar == "epsilon" ? layer.norm.epsilon : otherwise);
        }
        may_prepare_ = layer.constant_weights && launcher().prepares(made);
    }

    bool takes(const Lengths& sizes) const {
        size_t bytes;
        return kernel.is_family ? !launcher().workspace_bytes(invoker_.get(), sizes.data(), sizes.size(), &bytes) : sizes == kernel.sizes;
    }

    // False, with nothing launched, if it cannot take these tensors after all.
    bool launch(const Lengths& sizes, const Operands& given, void* stream) {
        const Launcher& native = launcher();
        void *by_operand[operand_count] = {}, *tensors[operand_count];
        for (size_t i = 0; i < given.size(); ++i)
            if (given[i]) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(given[i], &by_operand[i]));
        const auto list_tensors = [&] {
            for (size_t i = 0; i < operands_.size(); ++i) tensors[i] = by_operand[operands_[i]];
        };
        if (may_prepare_) {  // until that has been done, each launch prepares for itself
            list_tensors();
            hipfind_prepared* made;
            const int status = native.prepare(invoker_.get(), sizes.data(), sizes.size(), tensors, nullptr, stream, &made);
            prepared_.reset(made);
            may_prepare_ = status == HIPFIND_BAD_ARGUMENT;  // as in a graph capture, which a later call may not be in
        }
        size_t workspace_bytes;
        native.check(prepared_ ? native.prepared_workspace_bytes(prepared_.get(), sizes.data(), sizes.size(), &workspace_bytes)
                               : native.workspace_bytes(invoker_.get(), sizes.data(), sizes.size(), &workspace_bytes));
        const size_t statistic_bytes = aligned(sizes[0] * norm_groups_ * sizeof(float));
        const Scratch scratch(workspace_bytes + 2 * statistic_bytes, given[Y]);
        by_operand[SavedMean] = scratch.start;
        by_operand[SavedInverse] = scratch.start + statistic_bytes;
        list_tensors();
        const int status = native.launch(invoker_.get(), sizes.data(), sizes.size(), tensors, scalars_.data(),
                                         scratch.start + 2 * statistic_bytes, prepared_.get(), stream);
        if (status == HIPFIND_MISALIGNED || status == HIPFIND_OUTSIDE_CONDITIONS) return false;
        native.check(status);
        return true;
    }

    bool has_prepared_weights() const { return bool(prepared_); }

private:
    const int64_t norm_groups_;
    std::unique_ptr<hipfind_invoker, void (*)(hipfind_invoker*)> invoker_{nullptr, launcher().invoker_release};
    std::unique_ptr<hipfind_prepared, void (*)(hipfind_prepared*)> prepared_{nullptr, launcher().prepared_release};
    std::vector<Operand> operands_;
    std::vector<double> scalars_;
    bool may_prepare_ = false;
};

class LoadedLayer {
public:
    LoadedLayer(const Layer& layer, int device) : layer_(layer) {
        for (const Kernel& kernel : layer.kernels) kernels_.emplace_back(layer, kernel, device);
    }

    void run(const Operands& operands, void* stream) {
        const Form x(operands[X]);
        if (!std::equal(lengths_.begin(), lengths_.end(), x.lengths, x.lengths + x.rank)) choose(x);
        // Inductor lays its own tensors out as asked, but takes the caller's on trust.
        const auto is_packed = [&](Operand each) { return !operands[each] || Form(operands[each]).is_packed(layer_.channels_last); };
        const bool is_ours = chosen_ && (layer_.is_sliced || is_packed(X)) && is_packed(W) && is_packed(Residual) &&
                             chosen_->launch(sizes_, operands, stream);
        if (!is_ours) run_in_pytorch(layer_, operands);
        static const bool is_traced = std::getenv("HIPFIND_TRACE") && *std::getenv("HIPFIND_TRACE") == '1';
        if (is_traced) trace(is_ours);
    }

private:
    // The winner at these very sizes, or else the variant that won nearest to them.
    void choose(const Form& x) {
        sizes_ = lengths_ = Lengths(x.lengths, x.lengths + x.rank);
        if (x.rank == 3 && !layer_.norm.groups) sizes_.insert(sizes_.begin() + 2, 1);  // such a convolution has a height of 1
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
    std::vector<LoadedKernel> kernels_;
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

AOTITorchError aoti_torch_hipfind_layer(AtenTensorHandle y, AtenTensorHandle x, AtenTensorHandle w, AtenTensorHandle scale,
                                        AtenTensorHandle bias, AtenTensorHandle residual,
                                        std::vector<hipfind_package::LoadedLayer>& layers, int number, void* stream) {
    if (layers.empty()) layers = hipfind_package::load_layers(y);
    layers[number].run({x, w, scale, bias, residual, y}, stream);
    return AOTI_TORCH_SUCCESS;
}

}  // namespace

// The class in which Inductor keeps a model's kernels thus holds ours too, and frees the prepared weights with the model.
#define AOTInductorModelKernelsBase hipfind_package::ModelKernels
