#include "libraries.hpp"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
// After windows.h, which it needs.
#include <psapi.h>
#else
#include <dlfcn.h>
#include <link.h>
#endif

namespace hipfind {
namespace {

#ifdef _WIN32
std::vector<std::string> all_loaded() {
    std::vector<HMODULE> modules(4096);
    DWORD bytes = 0;
    K32EnumProcessModules(GetCurrentProcess(), modules.data(), DWORD(modules.size() * sizeof(HMODULE)), &bytes);
    std::vector<std::string> paths;
    char path[4096];
    for (const HMODULE module : modules)
        if (module && GetModuleFileNameA(module, path, sizeof path)) paths.push_back(path);
    return paths;
}

void* open_library(const char* path) { return LoadLibraryA(path); }
std::string why_not_opened() { return "error " + std::to_string(GetLastError()); }
void* find_symbol(void* handle, const char* name) { return reinterpret_cast<void*>(GetProcAddress(HMODULE(handle), name)); }
void close_library(void* handle) { FreeLibrary(HMODULE(handle)); }
#else
std::vector<std::string> all_loaded() {
    std::vector<std::string> paths;
    const auto add = [](dl_phdr_info* library, size_t, void* paths) {
        static_cast<std::vector<std::string>*>(paths)->push_back(library->dlpi_name);
        return 0;
    };
    dl_iterate_phdr(add, &paths);
    return paths;
}

void* open_library(const char* path) { return dlopen(path, RTLD_NOW | RTLD_LOCAL); }
std::string why_not_opened() { return dlerror(); }
void* find_symbol(void* handle, const char* name) { return dlsym(handle, name); }
void close_library(void* handle) { dlclose(handle); }
#endif

}  // namespace

Library::Library(const std::string& path, hipfind_status status, const char* what)
    : handle_(open_library(path.c_str())), path_(path) {
    if (!handle_) fail(status, "cannot load %s: %s", what, why_not_opened().c_str());
}

std::vector<std::string> Library::loaded(const char* prefix) {
    std::vector<std::string> paths;
    for (const std::string& path : all_loaded()) {
        const size_t name = path.find_last_of("/\\") + 1;
        if (path.find(prefix, name) == name) paths.push_back(path);
    }
    return paths;
}

void* Library::find(const char* name) const { return find_symbol(handle_, name); }
void Library::close() { close_library(handle_); }

Library::Function Library::operator[](const char* name) const {
    void* const address = find(name);
    if (!address) fail(HIPFIND_DEVICE_ERROR, "%s is too old: it has no %s", path_.c_str(), name);
    return {address};
}

}  // namespace hipfind
