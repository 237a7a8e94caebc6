// SHA-256, in the spellings in which files and the service give it.
#pragma once

#include <string>
#include <string_view>

namespace hipfind {

// The 32 bytes of the hash.
std::string sha256(std::string_view bytes);
std::string hexadecimal(std::string_view bytes);
std::string base64(std::string_view bytes);

}  // namespace hipfind
