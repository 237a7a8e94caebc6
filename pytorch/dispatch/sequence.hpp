// Runs a sequence of operator calls without returning to Python. compiled/sequences.py writes what is read here.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "reader.hpp"

namespace {

// A slot holds one of the sequence's inputs or, counting on from those, one of its calls' results.
class Sequence {
public:
    explicit Sequence(Reader in) {
        calls = in.list<Call>([&] {
            const std::string name = text(in), overload = text(in);
            return Call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()),
                        in.list<Argument>([&] { return argument(in); }), in.numbers()};
        });
        outputs = in.numbers();
    }

    c10::List<at::Tensor> run(c10::DispatchKeySet keys, std::vector<at::Tensor> slots) const {
        std::vector<c10::IValue> stack;
        for (const Call& call : calls) {
            for (const Argument& each : call.arguments) {
                if (each.kind == Slot) stack.emplace_back(slots[each.slots[0]]);
                else if (each.kind == Slots) stack.emplace_back(tensors_in(slots, each.slots));
                else stack.push_back(each.constant);
            }
            call.op.redispatchBoxed(keys, &stack);
            for (c10::IValue& result : stack) slots.push_back(std::move(result).toTensor());
            stack.clear();
            for (const int64_t slot : call.last_uses) slots[slot].reset();
        }
        return tensors_in(slots, outputs);
    }

private:
    enum Kind : int64_t { None, Bool, Integer, Real, Text, Integers, Slot, Slots, Reals };
    struct Argument { Kind kind; c10::IValue constant; Numbers slots; };
    struct Call { c10::OperatorHandle op; std::vector<Argument> arguments; Numbers last_uses; };

    std::vector<Call> calls;
    Numbers outputs;

    static std::string text(Reader& in) {
        const Numbers bytes = in.numbers();
        return {bytes.begin(), bytes.end()};
    }

    static Argument argument(Reader& in) {
        switch (const Kind kind = Kind(in.number())) {
            case None: return {kind};
            case Bool: return {kind, bool(in.number())};
            case Integer: return {kind, in.number()};
            case Real: return {kind, in.real()};
            case Text: return {kind, text(in)};
            case Integers: return {kind, in.numbers()};
            case Reals: return {kind, in.list<double>([&] { return in.real(); })};
            default: return {kind, {}, in.numbers()};
        }
    }

    static c10::List<at::Tensor> tensors_in(const std::vector<at::Tensor>& slots, const Numbers& wanted) {
        c10::List<at::Tensor> tensors;
        tensors.reserve(wanted.size());
        for (const int64_t slot : wanted) tensors.push_back(slots[slot]);
        return tensors;
    }
};

}  // namespace
