// Shared libraries that are opened at run time, so that building needs no vendor's headers.
#pragma once

#include <string>
#include <vector>

#include "errors.hpp"

namespace hipfind {

class Library {
public:
    // Fails with `status` if it cannot be loaded. `what` is what the message calls it.
    Library(const std::string& path, hipfind_status status, const char* what);
    explicit Library(void* handle) : handle_(handle) {}

    // One that comes with the system or its drivers, under its name on Linux or on Windows.
    static Library of_system([[maybe_unused]] const char* on_linux, [[maybe_unused]] const char* on_windows, const char* what,
                             hipfind_status status = HIPFIND_NOT_FOUND) {
#ifdef _WIN32
        return {on_windows, status, what};
#else
        return {on_linux, status, what};
#endif
    }

    // The paths of the process's libraries whose file names start so.
    static std::vector<std::string> loaded(const char* prefix);

    void* handle() const { return handle_; }
    // Null if it has no such symbol.
    void* find(const char* name) const;
    void close();

    // One of its functions, which converts to whatever pointer type it initialises.
    struct Function {
        void* address;
        template <class Pointer>
        operator Pointer*() const { return reinterpret_cast<Pointer*>(address); }
    };
    Function operator[](const char* name) const;

private:
    void* handle_;
    std::string path_;
};

}  // namespace hipfind
