// Opening a saved invoker, as client/saved.py writes it.
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "archive.hpp"
#include "digests.hpp"
#include "opening.hpp"

using namespace hipfind;

namespace {

// It stops early if the file starts as no archive does, so that a foreign one may be of any size.
std::string read_archive_file(const char* path) {
    const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(required(path, "the path"), "rb"), std::fclose);
    std::string bytes;
    char block[16384];
    while (const size_t count = file ? std::fread(block, 1, sizeof block, file.get()) : 0)
        if (bytes.append(block, count).compare(0, 2, "PK")) break;
    if (!file || std::ferror(file.get())) fail(HIPFIND_NOT_FOUND, "cannot read %s: %s", path, std::strerror(errno));
    return bytes;
}

hipfind_invoker* open_saved(std::string_view bytes, const Selector& device) {
    if (bytes.substr(0, 6) == "SQLite") fail(HIPFIND_BAD_DATA, "it is a bundle or a perf db");
    const Archive archive(bytes);
    const std::string plan_text = archive.read("invoker.json");
    Plan plan(Json::parse(plan_text, "the invoker"));

    std::map<std::string, std::string> codes;
    std::string digests = sha256(plan_text);
    for (const Launch& launch : plan.launches)
        if (!codes.count(launch.code_id)) digests += sha256(codes[launch.code_id] = archive.read(launch.code_id));
    // The first releases saved no digest, and have only the archive's checksums.
    if (archive.has("sha256") && archive.read("sha256") != hexadecimal(sha256(digests)))
        fail(HIPFIND_BAD_DATA, "its launches and code do not match their digest");

    Provenance provenance;
    if (archive.has("provenance.json")) {
        const Json note = Json::parse(archive.read("provenance.json"), "its provenance");
        if (note.has("network_config")) provenance.network_config = note["network_config"].text();
        if (note.has("solver")) provenance.solver = note["solver"].text();
    }
    return open_invoker(std::move(plan), [&](const std::string& id) { return codes[id]; }, device, provenance);
}

}  // namespace

int hipfind_invoker_open(const char* path, const char* device, hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        const std::string bytes = read_archive_file(path);
        *made = reading(path, "an invoker", [&] { return open_saved(bytes, Selector(device)); });
        return HIPFIND_OK;
    });
}

int hipfind_invoker_open_bytes(const void* bytes, size_t size, const char* device, hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        const std::string_view given(static_cast<const char*>(required(bytes, "bytes")), size);
        *made = reading("the data", "an invoker", [&] { return open_saved(given, Selector(device)); });
        return HIPFIND_OK;
    });
}
