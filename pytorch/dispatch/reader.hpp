// Reads the flat lists of numbers in which native.py describes things. A list starts with its length.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace {

using Numbers = std::vector<int64_t>;

struct Reader {
    const int64_t* next;

    int64_t number() { return *next++; }
    double real() { return std::bit_cast<double>(number()); }
    Numbers numbers() { return list<int64_t>([&] { return number(); }); }

    template <class Item, class Read>
    std::vector<Item> list(Read read) {
        std::vector<Item> items;
        for (int64_t count = number(); count; --count) items.push_back(read());
        return items;
    }
};

}  // namespace
