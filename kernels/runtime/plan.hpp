// An invoker's JSON (see kernels/invoker.py), checked and laid out so that a launch has little left to do.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "formulas.hpp"
#include "json.hpp"

namespace hipfind {

// A launch keeps its values and arguments on the stack, so they are limited.
constexpr size_t most_places = 16384, most_arguments = 256, most_argument_bytes = 8192;
constexpr int64_t most_threads = 1024;

// The value of every place of the formulas, at one call's sizes.
using Values = const int64_t*;

// An integer of the JSON: a constant, or the value at a place.
struct Number {
    int64_t constant = 0;
    int32_t place = -1;

    bool varies() const { return place >= 0; }
    int64_t operator()(Values values) const { return varies() ? values[place] : constant; }
};

enum class Type : uint8_t { Int32, Uint32, Int64, Uint64, Float, Double };

struct Tensor {
    std::string name, dtype, access;
    std::vector<Number> lengths, strides;
    int64_t element_bytes, alignment_bytes;
    bool is_used_in_preparing = false, is_used_afterwards = false;
};

// Strides are in bytes, and the contiguous axis is first.
struct TensorMap {
    static constexpr int rank = 5;
    // Room for any back end's form of one.
    static constexpr size_t cell_bytes = 192, cell_alignment = 64;
    std::array<int64_t, rank> lengths, strides, box, steps;
};

// A part of the workspace that preparing launches fill.
struct Part {
    Number offset, size_bytes;
};

// The fields of a launch's arguments that a call fills in. Each `at` is an offset in the arguments' bytes.
struct AddressField {
    static constexpr int workspace = -1;
    uint32_t at;
    int tensor;
    Number offset;
    std::optional<TensorMap> map;
};

struct ScalarField {
    uint32_t at;
    Type type;
    size_t scalar;
};

struct FormulaField {
    uint32_t at;
    Type type;
    int32_t place;
};

struct Launch {
    std::string code_id, kernel;
    // The grid, the block and the dynamic LDS, in the order in which a driver takes them.
    std::array<Number, 7> shape;
    bool prepares = false;

    // All the arguments, with their constants in place.
    std::string bytes;
    std::vector<uint32_t> argument_starts, argument_sizes;
    std::vector<AddressField> addresses;
    std::vector<ScalarField> scalars;
    std::vector<FormulaField> formulas;

    const Number& lds_bytes() const { return shape[6]; }
};

struct Plan {
    explicit Plan(const Json& json);

    // Fills in `values`, which has room for all places. False where the plan does not hold at these sizes.
    bool evaluate(const int64_t* sizes, size_t size_count, int64_t* values) const;

    // Null if it has none of that name. A backward pass may have only the gradient, such as dx for x, which is then given.
    const Tensor* tensor_or_gradient(const std::string& name) const;

    bool is_family = false;
    std::string backend, arch;
    Formulas formulas;
    std::vector<Tensor> tensors;
    std::vector<std::string> scalar_names;
    std::vector<double> scalar_defaults;
    Number workspace_bytes;
    std::vector<Part> prepared_parts;
    std::vector<Launch> launches;

private:
    // What the value at a place must lie within, to fit where it is used.
    struct Range {
        int32_t place;
        int64_t least, most;
    };

    Number read_number(const Json& json, int64_t least, int64_t most);
    void read_tensor(const Json& json);
    void read_launch(const Json& json);
    void read_address(const Json& json, std::optional<TensorMap> map, Launch& launch);
    void read_constant(const Json& json, Type type, Launch& launch);
    void read_part(const Json& json);
    bool threads_fit(const Launch& launch, Values values) const;

    std::vector<Range> ranges_;
    bool is_amd_ = false;
};

// Writes a value as an argument of that type.
template <class Value>
void store(void* to, Type type, Value value) {
    switch (type) {
        case Type::Int32:
        case Type::Uint32: *static_cast<uint32_t*>(to) = uint32_t(value); break;
        case Type::Int64:
        case Type::Uint64: *static_cast<uint64_t*>(to) = uint64_t(value); break;
        case Type::Float: *static_cast<float*>(to) = float(value); break;
        case Type::Double: *static_cast<double*>(to) = double(value); break;
    }
}

}  // namespace hipfind
