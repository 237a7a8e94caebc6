// Opening the winner of the service's answer to a find.
#include <cstring>

#include "digests.hpp"
#include "opening.hpp"

using namespace hipfind;

namespace {

std::string fetch_checked(const std::string& id, hipfind_fetcher fetch, void* context) {
    // A fetcher puts the id in a URL, a path or a command.
    if (id.empty() || id.size() > 64 || id.find_first_not_of("0123456789abcdef") != id.npos)
        fail(HIPFIND_BAD_DATA, "a code id is not hexadecimal");
    hipfind_fetched fetched{};
    if (fetch(id.c_str(), &fetched, context) || !fetched.bytes)
        fail(HIPFIND_NOT_FOUND, "the code object %s could not be fetched", id.c_str());
    std::string code(static_cast<const char*>(fetched.bytes), fetched.size);
    if (fetched.digest && !std::strstr(fetched.digest, ("sha-256=:" + base64(sha256(code)) + ':').c_str()))
        fail(HIPFIND_BAD_DATA, "the code object %s does not match its digest", id.c_str());
    return code;
}

hipfind_invoker* open_winner(const Json& answer, const FetchCode& fetch_code, const Selector& device) {
    if (answer.has("detail")) fail(HIPFIND_NOT_FOUND, "the service refused the find: %s", answer["detail"].text().c_str());
    const Json winner = answer["winner"];
    if (!winner.has("invoker")) fail(HIPFIND_NOT_FOUND, "the answer's winner has no invoker");
    const Provenance provenance{answer["network_config"].text(), winner["solver"].text(), {}};
    return open_invoker(Plan(winner["invoker"]), fetch_code, device, provenance);
}

}  // namespace

int hipfind_invoker_from_answer(const char* json, size_t json_size, hipfind_fetcher fetch, void* context, const char* device,
                                hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        const auto fetch_code = [&](const std::string& id) { return fetch_checked(id, required(fetch, "fetch"), context); };
        *made = reading("the answer", "one", [&] {
            return open_winner(Json::parse({required(json, "json"), json_size}, "the answer"), fetch_code, Selector(device));
        });
        return HIPFIND_OK;
    });
}
