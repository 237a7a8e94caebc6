#include "plan.hpp"

#include <algorithm>
#include <cstring>

#include "errors.hpp"

namespace hipfind {
namespace {

constexpr int newest_format = 3;
// Far more than any memory, and small enough that a sum of many cannot overflow.
constexpr int64_t most_bytes = int64_t(1) << 52;
constexpr size_t most_parts = 64;

size_t choice(const Json& json, std::initializer_list<const char*> names) {
    const auto found = std::find(names.begin(), names.end(), json.text());
    if (found == names.end()) json.reject("cannot be \"" + json.text() + '"');
    return found - names.begin();
}

Type argument_type(const Json& json) { return Type(choice(json, {"int32", "uint32", "int64", "uint64", "fp32", "fp64"})); }
size_t size_of(Type type) { return type == Type::Int32 || type == Type::Uint32 || type == Type::Float ? 4 : 8; }
bool is_float(Type type) { return type == Type::Float || type == Type::Double; }

int64_t element_bytes(const Json& dtype) {
    constexpr int64_t sizes[] = {1, 1, 1, 1, 2, 2, 2, 4, 4, 4, 8, 8, 8};
    return sizes[choice(dtype, {"fp8", "bf8", "int8", "uint8", "fp16", "bf16", "uint16", "fp32", "int32", "uint32", "fp64",
                                "int64", "uint64"})];
}

Formulas read_formulas(const Json& json) {
    Formulas formulas;
    formulas.inputs = json["inputs"].integer(1, most_places);
    for (const Json& step : json["steps"].items()) {
        if (formulas.places() == most_places) step.reject("are too many");
        const std::vector<Json> words = step.items(3);
        const auto op = Operator(choice(words[0], {"const", "add", "sub", "mul", "div", "mod", "min", "max", "gcd", "shl",
                                                   "and", "bits", "lt", "le", "eq", "ne"}));
        const int64_t last = formulas.places() - 1;
        if (op == Operator::Const) formulas.steps.push_back({op, words[1].integer(), 0});
        else formulas.steps.push_back({op, words[1].integer(0, last), words[2].integer(0, last)});
    }
    for (const Json& place : json["conditions"].items()) formulas.conditions.push_back(place.integer(0, formulas.places() - 1));
    return formulas;
}

TensorMap read_map(const Json& json) {
    const auto axes = [&](const char* key, int64_t least, int64_t most) {
        std::array<int64_t, TensorMap::rank> values;
        const std::vector<Json> items = json[key].items(TensorMap::rank);
        for (int axis = 0; axis < TensorMap::rank; ++axis) values[axis] = items[axis].integer(least, most);
        return values;
    };
    return {axes("lengths", 1, most_bytes), axes("strides", 0, most_bytes), axes("box", 1, 256), axes("steps", 1, 256)};
}

// Adds room to a launch's arguments, and returns where it starts.
uint32_t extend(Launch& launch, size_t size, size_t alignment) {
    const size_t start = (launch.bytes.size() + alignment - 1) / alignment * alignment;
    if (start + size > most_argument_bytes) fail(HIPFIND_BAD_DATA, "the arguments of %s are too large", launch.kernel.c_str());
    launch.bytes.resize(start + size);
    return uint32_t(start);
}

}  // namespace

Plan::Plan(const Json& json) {
    const int64_t format = json.has("format") ? json["format"].integer(1) : 1;
    if (format > newest_format) json.reject("has the format " + std::to_string(format) + ", which needs a newer hipfind");
    is_family = format == 3;
    if (is_family) formulas = read_formulas(json["formulas"]);
    choice(json["backend"], {"hip", "cuda", "cpu"});
    backend = json["backend"].text();
    arch = json["arch"].text();
    is_amd_ = arch.find("gfx") != arch.npos;
    for (const Json& tensor : json["tensors"].members()) read_tensor(tensor);
    for (const Json& scalar : json["scalars"].members()) {
        scalar_names.push_back(scalar.name());
        scalar_defaults.push_back(scalar.number());
    }
    workspace_bytes = read_number(json["workspace_bytes"], 0, most_bytes);
    for (const Json& launch : json["launches"].items()) read_launch(launch);
    if (is_family) return;
    for (const Launch& launch : launches) {
        if (!threads_fit(launch, nullptr)) fail(HIPFIND_BAD_DATA, "%s is given too many threads", launch.kernel.c_str());
    }
}

bool Plan::evaluate(const int64_t* sizes, size_t size_count, int64_t* values) const {
    if (!is_family) return true;
    if (size_count != formulas.inputs) return false;
    std::copy_n(required(sizes, "sizes"), size_count, values);
    if (!formulas.evaluate(values)) return false;
    for (const Range& range : ranges_)
        if (values[range.place] < range.least || values[range.place] > range.most) return false;
    for (const Launch& launch : launches)
        if (!threads_fit(launch, values)) return false;
    return true;
}

const Tensor* Plan::tensor_or_gradient(const std::string& name) const {
    for (const std::string& wanted : {name, 'd' + name})
        for (const Tensor& tensor : tensors)
            if (tensor.name == wanted) return &tensor;
    return nullptr;
}

bool Plan::threads_fit(const Launch& launch, Values values) const {
    int64_t threads = 1;
    for (int axis = 0; axis < 3; ++axis) {
        const int64_t blocks = launch.shape[axis](values), each = launch.shape[3 + axis](values);
        if (is_amd_ && blocks * each > UINT32_MAX) return false;  // AMD's dispatch packet counts threads in 32 bits
        threads *= each;
    }
    return threads <= most_threads;
}

Number Plan::read_number(const Json& json, int64_t least, int64_t most) {
    if (!is_family || !json.is_object()) return {json.integer(least, most)};
    const auto place = int32_t(json["at"].integer(0, formulas.places() - 1));
    const auto known = std::find_if(ranges_.begin(), ranges_.end(), [&](const Range& each) { return each.place == place; });
    if (known == ranges_.end()) ranges_.push_back({place, least, most});
    else *known = {place, std::max(known->least, least), std::min(known->most, most)};
    return {0, place};
}

void Plan::read_tensor(const Json& json) {
    Tensor& tensor = tensors.emplace_back();
    tensor.name = json.name();
    tensor.dtype = json["dtype"].text();
    tensor.element_bytes = element_bytes(json["dtype"]);
    choice(json["access"], {"in", "out", "inout"});
    tensor.access = json["access"].text();
    tensor.alignment_bytes = json["alignment_bytes"].integer(1, most_bytes);
    if (tensor.alignment_bytes & (tensor.alignment_bytes - 1)) json["alignment_bytes"].reject("must be a power of two");
    for (const Json& length : json["lengths"].items()) tensor.lengths.push_back(read_number(length, 1, most_bytes));
    if (tensor.lengths.size() > HIPFIND_MAX_RANK) json.reject("has too many axes");
    for (const Json& stride : json["strides"].items(tensor.lengths.size()))
        tensor.strides.push_back(read_number(stride, 0, most_bytes));
}

void Plan::read_launch(const Json& json) {
    Launch& launch = launches.emplace_back();
    launch.code_id = json["code"].text();
    launch.kernel = json["kernel"].text();
    const std::vector<Json> grid = json["grid"].items(3), block = json["block"].items(3), args = json["args"].items();
    for (int axis = 0; axis < 3; ++axis) {
        launch.shape[axis] = read_number(grid[axis], 1, axis ? 65535 : INT32_MAX);
        launch.shape[3 + axis] = read_number(block[axis], 1, most_threads);
    }
    launch.shape[6] = read_number(json["lds_bytes"], 0, INT32_MAX);
    launch.prepares = json.has("prepares");
    if (launch.prepares) read_part(json["prepares"]);

    const std::vector<Json> maps = json.has("tensor_maps") ? json["tensor_maps"].items() : std::vector<Json>();
    if (args.size() > most_arguments) json["args"].reject("are too many");
    if (maps.size() > args.size()) json["tensor_maps"].reject("are more than the arguments");
    for (size_t index = 0; index < args.size(); ++index) {
        const Json& arg = args[index];
        const bool is_map = index < maps.size();
        const uint32_t start = extend(launch, 0, is_map ? TensorMap::cell_alignment : 16);
        if (is_map) {
            read_address(arg, read_map(maps[index]), launch);
        } else if (arg.has("tensor") || arg.has("workspace_offset")) {
            read_address(arg, std::nullopt, launch);
        } else if (const Type type = argument_type(arg["dtype"]); arg.has("scalar")) {
            const auto named = std::find(scalar_names.begin(), scalar_names.end(), arg["scalar"].text());
            if (named == scalar_names.end()) arg["scalar"].reject(arg["scalar"].text() + " is not among the scalars");
            if (!is_float(type)) arg["dtype"].reject("must be fp32 or fp64 for a scalar");
            launch.scalars.push_back({extend(launch, size_of(type), 1), type, size_t(named - scalar_names.begin())});
        } else if (const Json value = arg["value"]; value.is_list()) {
            for (const Json& item : value.items()) read_constant(item, type, launch);
        } else {
            read_constant(value, type, launch);
        }
        launch.argument_starts.push_back(start);
        launch.argument_sizes.push_back(uint32_t(launch.bytes.size() - start));
    }
}

void Plan::read_address(const Json& json, std::optional<TensorMap> map, Launch& launch) {
    AddressField field{extend(launch, map ? TensorMap::cell_bytes : sizeof(uint64_t), 1), AddressField::workspace, {}, map};
    if (json.has("tensor")) {
        const std::string& name = json["tensor"].text();
        const auto named = std::find_if(tensors.begin(), tensors.end(), [&](const Tensor& each) { return each.name == name; });
        if (named == tensors.end()) json["tensor"].reject(name + " is not among the tensors");
        (launch.prepares ? named->is_used_in_preparing : named->is_used_afterwards) = true;
        field.tensor = int(named - tensors.begin());
        if (json.has("offset_bytes")) field.offset = read_number(json["offset_bytes"], 0, most_bytes);
    } else {
        field.offset = read_number(json["workspace_offset"], 0, most_bytes);
    }
    launch.addresses.push_back(field);
}

void Plan::read_constant(const Json& json, Type type, Launch& launch) {
    const uint32_t at = extend(launch, size_of(type), 1);
    const int64_t least = type == Type::Int32 ? INT32_MIN : type == Type::Uint32 || type == Type::Uint64 ? 0 : INT64_MIN;
    const int64_t most = type == Type::Int32 ? INT32_MAX : type == Type::Uint32 ? UINT32_MAX : INT64_MAX;
    uint64_t cell = 0;
    if (is_family && json.is_object()) launch.formulas.push_back({at, type, read_number(json, least, most).place});
    else if (is_float(type)) store(&cell, type, json.number());
    else if (type == Type::Uint64) cell = json.unsigned_integer();
    else store(&cell, type, json.integer(least, most));
    std::memcpy(&launch.bytes[at], &cell, size_of(type));
}

void Plan::read_part(const Json& json) {
    const Part part{read_number(json["workspace_offset"], 0, most_bytes), read_number(json["size_bytes"], 1, most_bytes)};
    const auto same = [](Number a, Number b) { return a.constant == b.constant && a.place == b.place; };
    for (const Part& known : prepared_parts)
        if (same(known.offset, part.offset) && same(known.size_bytes, part.size_bytes)) return;
    if (prepared_parts.size() == most_parts) json.reject("is set on too many launches");
    prepared_parts.push_back(part);
}

}  // namespace hipfind
