// Reading JSON. Whatever is missing or of the wrong kind fails with HIPFIND_BAD_DATA, and the message names it.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace hipfind {

// A value, which keeps its document alive.
class Json {
public:
    // `what` is what messages call the text, such as "the invoker".
    static Json parse(std::string_view text, const char* what);

    // The key under which it stands, or under which its list does.
    const char* name() const { return name_; }

    bool is_object() const;
    bool is_list() const;
    // False for a key whose value is null.
    bool has(const char* key) const;

    Json operator[](const char* key) const;
    std::vector<Json> items() const;
    std::vector<Json> items(size_t count) const;
    // The values of an object, in the text's order.
    std::vector<Json> members() const;

    const std::string& text() const;
    bool boolean() const;
    double number() const;
    int64_t integer(int64_t least = INT64_MIN, int64_t most = INT64_MAX) const;
    uint64_t unsigned_integer() const;

    [[noreturn]] void reject(const std::string& complaint) const;

private:
    using Node = nlohmann::ordered_json;
    Json(std::shared_ptr<const Node> node, const char* name) : node_(std::move(node)), name_(name) {}
    Json child(const Node& node, const char* name) const { return {{node_, &node}, name}; }

    std::shared_ptr<const Node> node_;
    const char* name_;
};

}  // namespace hipfind
