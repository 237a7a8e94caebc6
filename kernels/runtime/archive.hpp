// A zip archive, as Python's zipfile writes one of less than 4 GB. The system's zlib unpacks and checks its files.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "reading.hpp"

namespace hipfind {

// It refers to the bytes that it is given. Damage fails with HIPFIND_BAD_DATA.
class Archive {
public:
    explicit Archive(std::string_view bytes);

    bool has(const std::string& name) const { return entries_.count(name); }
    std::string read(const std::string& name) const;

private:
    Bytes bytes_;
    // Where each file's entry in the central directory starts.
    std::map<std::string, uint64_t> entries_;
};

}  // namespace hipfind
