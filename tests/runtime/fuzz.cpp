// Feeds the launcher's readers changed copies of sound inputs. It is built with the library's source, under sanitizers.
//
//     fuzz ROUNDS SEED CODE_FILE {json|answer|saved|bundle}=FILE...
//
// It prints how many of each file's copies were taken and how many refused. No changed invoker is launched, since it could
// tell a sound kernel to write anywhere: a dry run goes through the same arithmetic.
#include <hipfind.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <random>
#include <string>
#include <vector>

namespace {

std::mt19937_64 random_bits;
std::string code;

size_t below(size_t count) { return random_bits() % count; }

std::string read_file(const std::string& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

template <class Item, size_t count>
Item any_of(const Item (&items)[count]) { return items[below(count)]; }

// Most random changes only break the syntax, so this one keeps it: it puts another value in a number's place.
void replace_number(std::string& text) {
    const char* const values[] = {"0", "1", "2", "3", "5", "9", "-1", "64", "1025", "65536", "2147483647", "2147483648",
                                  "4503599627370496", "9223372036854775807", "-9223372036854775808", "18446744073709551615",
                                  "1e300", "0.5", "null", "[]", "{}", "\"x\"", "[1,2]", "{\"at\":0}", "{\"at\":1}", "{\"at\":5}"};
    const size_t start = text.find_first_of("0123456789", below(text.size()));
    if (start != text.npos) text.replace(start, text.find_first_not_of("0123456789.", start) - start, any_of(values));
}

void replace_operator(std::string& text) {
    const char* const names[] = {"\"add\"", "\"sub\"", "\"mul\"", "\"div\"", "\"mod\"", "\"gcd\"", "\"shl\"", "\"and\"", "\"max\""};
    const size_t start = text.find(any_of(names), below(text.size()));
    if (start != text.npos) text.replace(start, 5, any_of(names));
}

void change_bytes(std::string& bytes) {
    // A file's tables are at its ends, and a bundle's zeros are unused.
    size_t at = below(3) ? below(bytes.size()) : below(2) ? below(bytes.size()) % 200 : bytes.size() - 1 - below(bytes.size()) % 400;
    if (below(2)) at = std::min(bytes.find_first_not_of('\0', at), bytes.size() - 1);
    switch (below(8)) {
        case 0: bytes.resize(at); break;
        case 1: bytes.erase(at, below(40)); break;
        case 2: bytes.insert(at, bytes.substr(below(bytes.size()), below(200))); break;
        case 3: bytes.replace(at, 4, 4, below(2) ? '\xff' : '\0'); break;
        default: bytes[at] ^= char(1 << below(8));
    }
}

void read_arguments(const hipfind_launch_form* launch, void* copy) {
    for (size_t index = 0; index < launch->argument_count; ++index)
        static_cast<std::string*>(copy)->assign(static_cast<const char*>(launch->arguments[index]), launch->argument_sizes[index]);
}

// Takes the result of opening an invoker. False if that was a refusal.
bool use(int status, hipfind_invoker* const& invoker) {
    if (status != HIPFIND_OK) {
        if (invoker || status > HIPFIND_NOT_FOUND || !*hipfind_last_error()) std::abort();
        return false;
    }
    const int64_t lengths[] = {2, 3, 4, 5, 7, 8, 9, 64, 1000, 0, -1, INT32_MAX, INT64_MAX, INT64_MIN};
    const std::vector<void*> tensors(hipfind_tensor_count(invoker), reinterpret_cast<void*>(4096));
    for (int count = 0; count < 4; ++count) {
        std::vector<int64_t> sizes(hipfind_size_count(invoker));
        for (int64_t& length : sizes) length = count ? any_of(lengths) : 4;
        size_t bytes;
        hipfind_tensor_form form;
        std::string copy;
        hipfind_workspace_bytes(invoker, sizes.data(), sizes.size(), &bytes);
        for (size_t index = 0; index <= tensors.size(); ++index) hipfind_tensor(invoker, index, sizes.data(), sizes.size(), &form);
        hipfind_dry_run(invoker, sizes.data(), sizes.size(), tensors.data(), nullptr, reinterpret_cast<void*>(4096), read_arguments, &copy);
    }
    hipfind_invoker_release(invoker);
    return true;
}

bool use_bundle(const std::string& path) {
    hipfind_bundle* bundle;
    if (hipfind_bundle_open(path.c_str(), "cpu", &bundle)) return false;
    bool is_whole = true;
    for (size_t index = 0; const char* const listed = hipfind_bundle_key(bundle, index); ++index) {
        std::string key = listed;
        hipfind_invoker* invoker;
        for (size_t star; (star = key.find('*')) != key.npos;) key[star] = '4';
        const int status = hipfind_bundle_find(bundle, key.c_str(), nullptr, &invoker);
        is_whole &= use(status, invoker) || status == HIPFIND_NOT_FOUND;
        if (!key.empty()) change_bytes(key);
        use(hipfind_bundle_find(bundle, key.c_str(), nullptr, &invoker), invoker);
    }
    hipfind_bundle_close(bundle);
    return is_whole;
}

bool try_input(const std::string& kind, const std::string& text, const std::string& scratch_path) {
    const std::vector<char> bytes(text.begin(), text.end());  // with nothing after it, so that a read past its end shows
    hipfind_invoker* invoker;
    if (kind == "saved") return use(hipfind_invoker_open_bytes(bytes.data(), bytes.size(), "cpu", &invoker), invoker);
    if (kind == "json") {
        const hipfind_code given{"code", code.data(), code.size()};
        return use(hipfind_invoker_create(bytes.data(), bytes.size(), &given, 1, 0, &invoker), invoker);
    }
    if (kind == "answer") {
        const auto fetch = [](const char*, hipfind_fetched* fetched, void*) {
            *fetched = {code.data(), below(8) ? code.size() : below(code.size()), nullptr};
            return 0;
        };
        return use(hipfind_invoker_from_answer(bytes.data(), bytes.size(), fetch, nullptr, "cpu", &invoker), invoker);
    }
    std::ofstream(scratch_path, std::ios::binary) << text;
    return use_bundle(scratch_path);
}

}  // namespace

int main(int count, char** arguments) {
    const long rounds = std::atol(arguments[1]);
    random_bits.seed(std::atol(arguments[2]));
    code = read_file(arguments[3]);
    for (int index = 4; index < count; ++index) {
        const std::string given = arguments[index], kind = given.substr(0, given.find('='));
        const std::string sound = read_file(given.substr(kind.size() + 1));
        const bool is_text = kind == "json" || kind == "answer";
        const std::string scratch_path = arguments[3] + std::string(".changed");
        if (kind == "saved" && !try_input(kind, sound, scratch_path)) std::abort();
        long taken = 0;
        for (long round = 0; round < rounds; ++round) {
            std::string input = sound;
            for (size_t left = 1 + below(3); left && !input.empty(); --left) {
                if (!is_text || !below(4)) change_bytes(input);
                else if (below(4)) replace_number(input);
                else replace_operator(input);
            }
            taken += try_input(kind, input, scratch_path);
        }
        std::printf("%s %ld %ld\n", kind.c_str(), taken, rounds - taken);
    }
}
