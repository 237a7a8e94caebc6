// Evaluating the formulas that kernels/formulas.py records.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace hipfind {

enum class Operator : int64_t { Const, Add, Sub, Mul, Div, Mod, Min, Max, Gcd, Shl, And, Bits, Lt, Le, Eq, Ne };

// `left` and `right` are places, but a constant has its value in `left`.
struct Step {
    Operator op;
    int64_t left, right;
};

// A place numbers a value: first the inputs, and then the result of each step. Whoever fills this in checks that a step
// names only earlier places.
struct Formulas {
    size_t inputs = 0;
    std::vector<Step> steps;
    std::vector<int64_t> conditions;

    size_t places() const { return inputs + steps.size(); }

    // `values` has room for all places, and starts with the inputs. False if a condition fails or a step has no result.
    bool evaluate(int64_t* values) const {
        int64_t* result = values + inputs;
        for (const Step& step : steps) {
            if (step.op == Operator::Const) *result = step.left;
            else if (!compute(step.op, values[step.left], values[step.right], result)) return false;
            ++result;
        }
        for (const int64_t place : conditions)
            if (!values[place]) return false;
        return true;
    }

private:
    [[gnu::always_inline]] static bool compute(Operator op, int64_t a, int64_t b, int64_t* result) {
        switch (op) {
            case Operator::Add: return !__builtin_add_overflow(a, b, result);
            case Operator::Sub: return !__builtin_sub_overflow(a, b, result);
            case Operator::Mul: return !__builtin_mul_overflow(a, b, result);
            case Operator::Shl: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, int64_t(1) << b, result);
            case Operator::Div:
            case Operator::Mod: {
                if (!b || (a == INT64_MIN && b == -1)) return false;
                if (!(uint64_t(a | b) >> 32)) {  // the usual case, and several times as fast on many processors
                    *result = op == Operator::Div ? uint32_t(a) / uint32_t(b) : uint32_t(a) % uint32_t(b);
                    return true;
                }
                const int64_t rest = a % b;
                const bool rounded_up = rest && (rest < 0) != (b < 0);
                *result = op == Operator::Div ? a / b - rounded_up : rest + rounded_up * b;
                return true;
            }
            case Operator::Gcd:
                if (a == INT64_MIN || b == INT64_MIN) return false;
                *result = std::gcd(a, b);
                return true;
            case Operator::Bits: *result = a ? 64 - __builtin_clzll(a < 0 ? -uint64_t(a) : uint64_t(a)) : 0; return true;
            case Operator::Min: *result = a < b ? a : b; return true;
            case Operator::Max: *result = a < b ? b : a; return true;
            case Operator::And: *result = a & b; return true;
            case Operator::Lt: *result = a < b; return true;
            case Operator::Le: *result = a <= b; return true;
            case Operator::Eq: *result = a == b; return true;
            case Operator::Ne: *result = a != b; return true;
            default: return false;
        }
    }
};

}  // namespace hipfind
