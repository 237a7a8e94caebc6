// Reading the fields of a binary file, with no way to pass its end.
#pragma once

#include <cstdint>
#include <string_view>

#include "errors.hpp"

namespace hipfind {

class Bytes {
public:
    // `what` is what a message calls them.
    Bytes(std::string_view bytes, const char* what) : bytes_(bytes), what_(what) {}

    std::string_view part(uint64_t start, uint64_t size) const {
        if (start > bytes_.size() || size > bytes_.size() - start) fail(HIPFIND_BAD_DATA, "%s is cut short", what_);
        return bytes_.substr(start, size);
    }

    // An unsigned, little-endian integer of so many bytes.
    uint64_t number(uint64_t start, int size) const {
        const std::string_view field = part(start, size);
        uint64_t value = 0;
        while (size--) value = value << 8 | uint8_t(field[size]);
        return value;
    }

private:
    std::string_view bytes_;
    const char* what_;
};

}  // namespace hipfind
