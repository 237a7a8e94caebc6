#include "json.hpp"

#define JSON_NO_IO
#include <nlohmann/json.hpp>

#include "errors.hpp"

namespace hipfind {

Json Json::parse(std::string_view text, const char* what) {
    constexpr int most_depth = 32;  // the parser copies values by recursion
    const auto check_depth = [what](int depth, Node::parse_event_t, Node&) {
        if (depth > most_depth) fail(HIPFIND_BAD_DATA, "%s is nested too deeply", what);
        return true;
    };
    try {
        return {std::make_shared<Node>(Node::parse(text.data(), text.data() + text.size(), check_depth)), what};
    } catch (const Node::exception& error) {
        fail(HIPFIND_BAD_DATA, "%s is not JSON: %s", what, error.what());
    }
}

bool Json::is_object() const { return node_->is_object(); }
bool Json::is_list() const { return node_->is_array(); }

bool Json::has(const char* key) const {
    const auto found = node_->find(key);
    return found != node_->end() && !found->is_null();
}

Json Json::operator[](const char* key) const {
    if (!is_object()) reject("must be an object");
    const auto found = node_->find(key);
    if (found == node_->end() || found->is_null()) reject(std::string("has no ") + key);
    return child(*found, found.key().c_str());
}

std::vector<Json> Json::items() const {
    if (!is_list()) reject("must be a list");
    std::vector<Json> items;
    items.reserve(node_->size());
    for (const Node& item : *node_) items.push_back(child(item, name_));
    return items;
}

std::vector<Json> Json::items(size_t count) const {
    if (!is_list() || node_->size() != count) reject("must be a list of " + std::to_string(count));
    return items();
}

std::vector<Json> Json::members() const {
    if (!is_object()) reject("must be an object");
    std::vector<Json> members;
    for (auto each = node_->begin(); each != node_->end(); ++each) members.push_back(child(*each, each.key().c_str()));
    return members;
}

const std::string& Json::text() const {
    if (!node_->is_string()) reject("must be a string");
    return node_->get_ref<const std::string&>();
}

bool Json::boolean() const {
    if (!node_->is_boolean()) reject("must be true or false");
    return node_->get<bool>();
}

double Json::number() const {
    if (!node_->is_number()) reject("must be a number");
    return node_->get<double>();
}

int64_t Json::integer(int64_t least, int64_t most) const {
    if (!node_->is_number_integer()) reject("must be an integer");
    const int64_t value = node_->get<int64_t>();
    if (value < least || value > most || (value < 0 && node_->is_number_unsigned()))
        reject("must be from " + std::to_string(least) + " to " + std::to_string(most));
    return value;
}

uint64_t Json::unsigned_integer() const {
    if (!node_->is_number_unsigned()) reject("must be an integer that is not negative");
    return node_->get<uint64_t>();
}

void Json::reject(const std::string& complaint) const { fail(HIPFIND_BAD_DATA, "%s %s", name_, complaint.c_str()); }

}  // namespace hipfind
