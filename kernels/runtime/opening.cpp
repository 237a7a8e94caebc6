#include "opening.hpp"

#include "reading.hpp"

namespace hipfind {
namespace {

// Drivers take a code object without its size, and would read past the end of one that is cut short.
void check_code_is_whole(std::string_view code) {
    // The offsets of fields in a 64-bit ELF file's header, and in an entry of its table of segments.
    constexpr int segments = 32, sections = 40, segment_size = 54, segment_count = 56, section_size = 58, section_count = 60;
    constexpr int start_in_file = 8, size_in_file = 32;
    if (code.substr(0, 5) != "\177ELF\2") fail(HIPFIND_BAD_DATA, "a code object is no ELF file");
    const Bytes file(code, "a code object");
    file.part(file.number(sections, 8), file.number(section_size, 2) * file.number(section_count, 2));
    for (uint64_t index = 0; index < file.number(segment_count, 2); ++index) {
        const uint64_t entry = file.number(segments, 8) + index * file.number(segment_size, 2);
        file.part(file.number(entry + start_in_file, 8), file.number(entry + size_in_file, 8));
    }
}

}  // namespace

Selector::Selector(const char* text) : name(required(text, "the device")), backend(name.substr(0, name.find(':'))) {
    const std::string which = name.substr(std::min(name.size(), backend.size() + 1));
    const bool is_number = which.size() <= 3 && which.find_first_not_of("0123456789") == which.npos;
    if ((backend == "hip" || backend == "cuda" || backend == "cpu") && is_number) index = which.empty() ? 0 : std::stoi(which);
    else if (backend == "cpu") arch = which == "gfx942" ? "cpu" : "cpu-" + which;  // the plain cpu has that form
    else fail(HIPFIND_BAD_ARGUMENT, "\"%s\" is not a device: use cpu, hip:N or cuda:N", text);
}

hipfind_invoker* open_invoker(Plan plan, const FetchCode& fetch_code, const Selector& device, Provenance provenance) {
    if (plan.backend != device.backend || (!device.arch.empty() && device.arch != plan.arch))
        fail(HIPFIND_WRONG_DEVICE, "this invoker was built for %s, and does not run on %s", plan.arch.c_str(), device.name.c_str());
    if (const Tensor* x = plan.is_family ? nullptr : plan.tensor_or_gradient("x"))
        for (const Number& length : x->lengths) provenance.sizes.push_back(length.constant);
    const auto fetch_whole_code = [&](const std::string& id) {
        std::string code = fetch_code(id);
        check_code_is_whole(code);
        return code;
    };
    auto invoker = std::make_unique<hipfind_invoker>(std::move(plan), fetch_whole_code, device.index);
    invoker->network_config = std::move(provenance.network_config);
    invoker->solver = std::move(provenance.solver);
    invoker->own_sizes = std::move(provenance.sizes);
    invoker->load();
    return invoker.release();
}

}  // namespace hipfind
