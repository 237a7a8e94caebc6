#include "digests.hpp"

#include <array>
#include <cmath>
#include <cstdint>

namespace hipfind {
namespace {

using Hash = std::array<uint32_t, 8>;

// FIPS 180-4 defines them as the fractions of the square and cube roots of the first primes.
struct HashConstants {
    Hash start;
    std::array<uint32_t, 64> rounds;

    HashConstants() {
        const auto fraction = [](double root) { return uint32_t(std::ldexp(root - std::floor(root), 32)); };
        for (size_t count = 0, number = 2; count < rounds.size(); ++number) {
            size_t divisor = 2;
            while (number % divisor) ++divisor;
            if (divisor < number) continue;
            if (count < start.size()) start[count] = fraction(std::sqrt(double(number)));
            rounds[count++] = fraction(std::cbrt(double(number)));
        }
    }
};
const HashConstants hash_constants;

uint32_t rotated(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

void add_block(Hash& hash, const char* block) {
    uint32_t words[64] = {};
    for (int at = 0; at < 64; ++at) words[at / 4] = words[at / 4] << 8 | uint8_t(block[at]);
    for (int at = 16; at < 64; ++at) {
        const uint32_t older = words[at - 15], newer = words[at - 2];
        words[at] = words[at - 16] + (rotated(older, 7) ^ rotated(older, 18) ^ older >> 3) + words[at - 7] +
                    (rotated(newer, 17) ^ rotated(newer, 19) ^ newer >> 10);
    }
    auto [a, b, c, d, e, f, g, h] = hash;
    for (int round = 0; round < 64; ++round) {
        const uint32_t first = h + (rotated(e, 6) ^ rotated(e, 11) ^ rotated(e, 25)) + ((e & f) ^ (~e & g)) +
                               hash_constants.rounds[round] + words[round];
        const uint32_t second = (rotated(a, 2) ^ rotated(a, 13) ^ rotated(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    const Hash added = {a, b, c, d, e, f, g, h};
    for (size_t at = 0; at < hash.size(); ++at) hash[at] += added[at];
}

}  // namespace

std::string sha256(std::string_view bytes) {
    Hash hash = hash_constants.start;
    const size_t whole = bytes.size() / 64 * 64;
    for (size_t at = 0; at < whole; at += 64) add_block(hash, bytes.data() + at);
    std::string tail = std::string(bytes.substr(whole)) + '\x80';
    tail.resize(tail.size() <= 56 ? 56 : 120);
    for (int shift = 56; shift >= 0; shift -= 8) tail += char(uint64_t(bytes.size()) * 8 >> shift);
    for (size_t at = 0; at < tail.size(); at += 64) add_block(hash, tail.data() + at);
    std::string digest;
    for (const uint32_t word : hash)
        for (int shift = 24; shift >= 0; shift -= 8) digest += char(word >> shift);
    return digest;
}

std::string hexadecimal(std::string_view bytes) {
    std::string text;
    for (const uint8_t byte : bytes) text += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
    return text;
}

std::string base64(std::string_view bytes) {
    const auto byte = [&](size_t at) { return at < bytes.size() ? uint8_t(bytes[at]) : 0; };
    std::string text;
    for (size_t bit = 0; bit < 8 * bytes.size(); bit += 6) {
        const int pair = byte(bit / 8) << 8 | byte(bit / 8 + 1);
        text += "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"[pair >> (10 - bit % 8) & 63];
    }
    return text.append(-text.size() % 4, '=');
}

}  // namespace hipfind
