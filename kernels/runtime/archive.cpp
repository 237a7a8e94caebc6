#include "archive.hpp"

#include "libraries.hpp"

namespace hipfind {
namespace {

// z_stream of zlib.h.
struct InflateStream {
    const char* input;
    unsigned input_left;
    unsigned long input_done;
    char* output;
    unsigned output_left;
    unsigned long output_done;
    void *message, *state, *allocate, *free, *context;
    int data_type;
    unsigned long adler, reserved;
};

struct Zlib {
    const Library library = Library::of_system("libz.so.1", "zlib1.dll", "zlib, which unpacks saved invokers");
    int (*start)(InflateStream*, int window_bits, const char* version, int stream_size) = library["inflateInit2_"];
    int (*inflate)(InflateStream*, int flush) = library["inflate"];
    int (*end)(InflateStream*) = library["inflateEnd"];
    unsigned long (*crc32)(unsigned long, const char*, unsigned) = library["crc32"];
};

// Whether it gave just as many bytes as `output` has.
bool inflate_into(const Zlib& zlib, std::string_view input, std::string& output) {
    constexpr int without_header = -15, finish = 4, stream_end = 1;
    InflateStream stream{};
    stream.input = input.data(), stream.input_left = unsigned(input.size());
    stream.output = output.data(), stream.output_left = unsigned(output.size());
    if (zlib.start(&stream, without_header, "1.2", sizeof stream)) throw std::bad_alloc();
    const int status = zlib.inflate(&stream, finish);
    zlib.end(&stream);
    return status == stream_end && !stream.output_left;
}

// The records' signatures and sizes, and the offsets of their fields, are from PKWARE's APPNOTE.
namespace end_record {
constexpr std::string_view signature = "PK\5\6";
constexpr int entry_count = 10, directory = 16;
}  // namespace end_record

namespace directory_entry {
constexpr std::string_view signature = "PK\1\2";
constexpr int method = 10, crc = 16, packed_size = 20, size = 24, name_size = 28, extra_size = 30, comment_size = 32,
              header = 42, name = 46;
}  // namespace directory_entry

namespace file_header {
constexpr int name_size = 26, extra_size = 28, name = 30;
}

}  // namespace

Archive::Archive(std::string_view bytes) : bytes_(bytes, "the archive") {
    namespace entry = directory_entry;
    const size_t end = bytes.rfind(end_record::signature);
    if (end == bytes.npos) fail(HIPFIND_BAD_DATA, "it is cut short, or is no zip archive");
    uint64_t at = bytes_.number(end + end_record::directory, 4);
    for (uint64_t left = bytes_.number(end + end_record::entry_count, 2); left; --left) {
        if (bytes_.part(at, 4) != entry::signature) fail(HIPFIND_BAD_DATA, "the archive's directory is damaged");
        const uint64_t name_size = bytes_.number(at + entry::name_size, 2);
        entries_.emplace(bytes_.part(at + entry::name, name_size), at);
        at += entry::name + name_size + bytes_.number(at + entry::extra_size, 2) + bytes_.number(at + entry::comment_size, 2);
    }
}

std::string Archive::read(const std::string& name) const {
    namespace entry = directory_entry;
    constexpr uint64_t stored = 0, deflated = 8, most_deflate_ratio = 1032;
    if (!has(name)) fail(HIPFIND_BAD_DATA, "the archive has no %s", name.c_str());
    const Zlib zlib;
    const uint64_t at = entries_.at(name), header = bytes_.number(at + entry::header, 4);
    const uint64_t method = bytes_.number(at + entry::method, 2), size = bytes_.number(at + entry::size, 4);
    const uint64_t start = header + file_header::name + bytes_.number(header + file_header::name_size, 2) +
                           bytes_.number(header + file_header::extra_size, 2);
    const std::string_view packed = bytes_.part(start, bytes_.number(at + entry::packed_size, 4));

    std::string content;
    bool is_whole = method == stored;
    if (method == stored) {
        content = packed;
    } else if (method == deflated && size <= packed.size() * most_deflate_ratio) {
        content.resize(size);
        is_whole = inflate_into(zlib, packed, content);
    }
    if (!is_whole || zlib.crc32(0, content.data(), unsigned(content.size())) != bytes_.number(at + entry::crc, 4))
        fail(HIPFIND_BAD_DATA, "%s does not match its checksum", name.c_str());
    return content;
}

}  // namespace hipfind
