#include "family.hpp"

#include <charconv>

namespace hipfind {
namespace {

std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> words(1);
    for (const char letter : text) {
        if (letter == separator) words.emplace_back();
        else words.back() += letter;
    }
    return words;
}

// From text such as 2x8x9x9. Empty if it is anything else.
std::vector<int64_t> integers_in(const std::string& text) {
    std::vector<int64_t> integers;
    for (const std::string& word : split(text, 'x')) {
        const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), integers.emplace_back());
        if (error != std::errc() || end != word.data() + word.size()) return {};
    }
    return integers;
}

}  // namespace

std::optional<Member> Member::of(std::string family, const std::string& network_config) {
    for (const char* rule_for_y : {"-output_pads:", "-pad_mode:"}) family = family.substr(0, family.find(rule_for_y));
    const std::vector<std::string> patterns = split(family, '-'), fields = split(network_config, '-');
    if (patterns.size() != fields.size()) return std::nullopt;
    Member member;
    for (size_t index = 0; index < fields.size(); ++index)
        if (!member.add_field(patterns[index], fields[index])) return std::nullopt;
    if (member.sizes_.empty()) return std::nullopt;
    return member;
}

// The field of a tensor that grows with x has its name, its lengths, perhaps its layout or strides, and its type.
bool Member::add_field(const std::string& pattern, const std::string& field) {
    const std::vector<std::string> wanted = split(pattern, ':'), given = split(field, ':');
    const std::string& name = wanted[0];
    if (name != "x" && name != "y" && name != "dx" && name != "dy") return pattern == field;
    if (given.size() != wanted.size() || given.size() < 3 || given[0] != name) return false;
    NamedTensor& tensor = tensors_.emplace_back(NamedTensor{name, integers_in(given[1]), {}});
    for (size_t index = 2; index < given.size(); ++index) {
        if (wanted[index].rfind("order", 0) == 0) {
            tensor.strides = integers_in(given[index]);
            if (tensor.strides.size() != tensor.lengths.size()) return false;
        } else if (wanted[index] != given[index]) {
            return false;
        }
    }
    const std::vector<std::string> lengths = split(wanted[1], 'x');
    if (lengths.size() != tensor.lengths.size()) return false;
    for (size_t axis = 0; axis < lengths.size(); ++axis)
        if (lengths[axis] == "*" ? tensor.lengths[axis] < 2 : lengths[axis] != std::to_string(tensor.lengths[axis])) return false;
    if (name == "x") sizes_ = tensor.lengths;
    return true;
}

bool Member::is_computed_by(const Plan& plan, Values values) const {
    for (const NamedTensor& named : tensors_) {
        const Tensor* const tensor = plan.tensor_or_gradient(named.name);
        if (!tensor || tensor->lengths.size() != named.lengths.size()) return false;
        for (size_t axis = 0; axis < named.lengths.size(); ++axis) {
            if (tensor->lengths[axis](values) != named.lengths[axis]) return false;
            if (!named.strides.empty() && named.lengths[axis] > 1 && tensor->strides[axis](values) != named.strides[axis]) return false;
        }
    }
    return true;
}

}  // namespace hipfind
