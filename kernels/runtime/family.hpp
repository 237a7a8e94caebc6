// Whether a problem belongs to a family, going by their keys. solvers/families/family.py spells a family's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plan.hpp"

namespace hipfind {

// A problem whose network config reads as a family's key does, with lengths in the places of the stars.
class Member {
public:
    static std::optional<Member> of(std::string family, const std::string& network_config);

    // The lengths of its x.
    const std::vector<int64_t>& sizes() const { return sizes_; }

    // Whether an invoker of the family, at those sizes, has the very tensors that the network config names. Families
    // can read alike and still differ in the order of their axes, or in how the lengths of y follow from those of x.
    bool is_computed_by(const Plan& plan, Values values) const;

private:
    struct NamedTensor {
        std::string name;
        // The strides are empty where a layout's name gives them.
        std::vector<int64_t> lengths, strides;
    };

    bool add_field(const std::string& pattern, const std::string& field);

    std::vector<NamedTensor> tensors_;
    std::vector<int64_t> sizes_;
};

}  // namespace hipfind
