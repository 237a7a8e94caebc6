// Looking problems and families up in a bundle, whose tables are those of perfdb/db/tables.py.
#include <algorithm>
#include <cmath>

#include "database.hpp"
#include "digests.hpp"
#include "family.hpp"
#include "opening.hpp"

using namespace hipfind;

namespace {

// BUNDLE_MARK of perfdb/db/database.py.
constexpr double bundle_mark = 0x68666264;
// Revisions of migrations/: the newest that this file reads, and the one that added digests and families.
constexpr std::string_view newest_revision = "0003", revision_with_families = "0003";

// digest_of of perfdb/results/rows.py.
void check_digest(const Database::Row& row, std::initializer_list<const char*> columns) {
    std::string joined;
    for (const char* column : columns) joined += row.text(column) + '\0';
    joined.pop_back();
    if (row.text("digest") != hexadecimal(sha256(joined)))
        fail(HIPFIND_BAD_DATA, "the entry of %s does not match its digest", row.text(*columns.begin()).c_str());
}

// cost_us of solvers/find/ranking.py.
double cost_us(const Database::Row& trial, const hipfind_terms& terms) {
    double time_us = trial.number("time_us", INFINITY);
    if (terms.constant_weights) time_us = trial.number("prepared_time_us", time_us);
    const double margin_us = trial.number("margin_us");
    return margin_us <= 0.05 * time_us ? time_us - margin_us : time_us;
}

// Variant.distance of solvers/families/variant.py.
double distance(const Json& variant, const std::vector<int64_t>& sizes) {
    double ratio = 1;
    for (const int64_t length : sizes) ratio *= double(length);
    for (const Json& length : variant["sizes"].items()) ratio /= double(length.integer(1));
    return std::max(ratio, 1 / ratio);
}

bool meets(const Plan& plan, Values values, const hipfind_terms& terms) {
    for (const Tensor& tensor : plan.tensors)
        if (terms.alignment_bytes && tensor.alignment_bytes > std::max(int64_t(terms.alignment_bytes), tensor.element_bytes)) return false;
    return !terms.limits_workspace || size_t(plan.workspace_bytes(values)) <= terms.workspace_limit_bytes;
}

}  // namespace

struct hipfind_bundle {
    hipfind_bundle(const char* path, const char* device) : path(path), device_(device), database_(path) {
        const std::vector<Database::Row> marks = database_.query("PRAGMA application_id");
        if (marks.empty() || marks[0].number("application_id") != bundle_mark)
            fail(HIPFIND_BAD_DATA, "it is some other SQLite file, and `hipfind bundle` makes a bundle of a perf db");
        const std::vector<Database::Row> revisions = database_.query("SELECT version_num FROM alembic_version");
        const std::string revision = revisions.size() == 1 ? revisions[0].text("version_num") : "unknown";
        if (revision > newest_revision) fail(HIPFIND_BAD_DATA, "its format is %s, which needs a newer hipfind", revision.c_str());
        has_digests_and_families_ = revision >= revision_with_families;
        choose_devices();
        add_keys("SELECT DISTINCT network_config AS key FROM problems JOIN trials ON problem_id = problems.id WHERE device_id = ?");
        first_family_ = keys.size();
        if (has_digests_and_families_) add_keys("SELECT DISTINCT family AS key FROM families WHERE device_id = ?");
    }

    hipfind_invoker* find(const std::string& network_config, const hipfind_terms& terms) const {
        if (hipfind_invoker* own = own_winner(network_config, terms)) return own;
        for (size_t index = first_family_; index < keys.size(); ++index) {
            const std::optional<Member> member = Member::of(keys[index], network_config);
            hipfind_invoker* const invoker = member ? best_variant(keys[index], member->sizes(), &*member, terms) : nullptr;
            if (!invoker) continue;
            invoker->network_config = network_config;
            return invoker;
        }
        const bool is_known = std::count(keys.begin(), keys.begin() + first_family_, network_config);
        fail(HIPFIND_NOT_FOUND, "%s has no kernel %sfor %s", path.c_str(), is_known ? "within these terms " : "", network_config.c_str());
    }

    hipfind_invoker* find_family(const std::string& family, const std::vector<int64_t>& sizes, const hipfind_terms& terms) const {
        if (!std::count(keys.begin() + first_family_, keys.end(), family))
            fail(HIPFIND_NOT_FOUND, "%s has no family %s", path.c_str(), family.c_str());
        if (hipfind_invoker* invoker = best_variant(family, sizes, nullptr, terms)) return invoker;
        fail(HIPFIND_OUTSIDE_CONDITIONS, "no invoker of %s holds at these sizes and within these terms", family.c_str());
    }

    const std::string path;
    // The network configs, and then the families.
    std::vector<std::string> keys;

private:
    // Any device of the same architecture has kernels that are right. One with as many compute units goes first.
    void choose_devices() {
        const std::lock_guard alone(loading_lock());
        const Device& device = Device::open(device_.backend, device_.index);
        const std::string arch = device_.arch.empty() ? device.arch() : device_.arch;
        std::string held;
        for (const Database::Row& row : database_.query("SELECT id, name FROM devices ORDER BY id")) {
            const std::string &name = row.text("name"), its_arch = name.substr(0, name.find(':'));
            held += (held.empty() ? "" : ", ") + name;
            if (name == arch + ':' + std::to_string(device.compute_units())) device_ids_.insert(device_ids_.begin(), row.text("id"));
            else if (device_.arch.empty() ? device.runs(its_arch) : its_arch == arch) device_ids_.push_back(row.text("id"));
        }
        if (device_ids_.empty())
            fail(HIPFIND_WRONG_DEVICE, "%s holds kernels for %s, but %s is a %s", path.c_str(), held.empty() ? "no device" : held.c_str(),
                 device_.name.c_str(), arch.c_str());
    }

    void add_keys(const char* sql) {
        std::vector<std::string> found;
        for (const std::string& device_id : device_ids_)
            for (const Database::Row& row : database_.query(sql, {device_id})) found.push_back(row.text("key"));
        std::sort(found.begin(), found.end());
        keys.insert(keys.end(), found.begin(), std::unique(found.begin(), found.end()));
    }

    // Null if there is none.
    hipfind_invoker* own_winner(const std::string& network_config, const hipfind_terms& terms) const {
        for (const std::string& device_id : device_ids_) {
            const std::vector<Database::Row> trials = database_.query(
                "SELECT trials.*, network_config FROM trials JOIN problems ON problems.id = problem_id WHERE network_config = ?"
                " AND device_id = ? AND outcome = 'ok' AND invoker_json IS NOT NULL ORDER BY trials.id",
                {network_config, device_id});
            const Database::Row* best = nullptr;
            std::optional<Plan> best_plan;
            for (const Database::Row& trial : trials) {
                if (has_digests_and_families_) check_digest(trial, {"network_config", "invoker_json"});
                if (terms.deterministic && !trial.number("deterministic")) continue;
                if (best && cost_us(trial, terms) >= cost_us(*best, terms)) continue;
                Plan plan(Json::parse(trial.text("invoker_json"), "an invoker"));
                if (!plan.is_family && meets(plan, nullptr, terms)) best = &trial, best_plan = std::move(plan);
            }
            if (best) return open(std::move(*best_plan), {network_config, best->text("solver"), {}});
        }
        return nullptr;
    }

    // Of those that hold at the sizes, the one that won nearest to them. Null if there is none.
    hipfind_invoker* best_variant(const std::string& family, const std::vector<int64_t>& sizes, const Member* member,
                                  const hipfind_terms& terms) const {
        for (const std::string& device_id : device_ids_) {
            std::optional<Json> best;
            std::optional<Plan> best_plan;
            for (const Database::Row& row :
                 database_.query("SELECT * FROM families WHERE family = ? AND device_id = ? ORDER BY id", {family, device_id})) {
                check_digest(row, {"family", "id", "body", "code_ids"});
                const Json variant = Json::parse(row.text("body"), "a family's entry");
                if (terms.deterministic && !variant["deterministic"].boolean()) continue;
                if (best && distance(variant, sizes) >= distance(*best, sizes)) continue;
                Plan plan(Json::parse(variant["invoker_json"].text(), "an invoker"));
                std::vector<int64_t> values(plan.formulas.places());
                if (!plan.is_family || !plan.evaluate(sizes.data(), sizes.size(), values.data())) continue;
                if (meets(plan, values.data(), terms) && (!member || member->is_computed_by(plan, values.data())))
                    best = variant, best_plan = std::move(plan);
            }
            if (best) return open(std::move(*best_plan), {"", (*best)["solver"].text(), sizes});
        }
        return nullptr;
    }

    hipfind_invoker* open(Plan plan, Provenance provenance) const {
        const auto fetch_code = [this](const std::string& id) {
            const std::vector<Database::Row> rows = database_.query("SELECT code, sha256 FROM code_objects WHERE id = ?", {id});
            if (rows.empty()) fail(HIPFIND_BAD_DATA, "it lacks the code object %s", id.c_str());
            if (hexadecimal(sha256(rows[0].text("code"))) != rows[0].text("sha256"))
                fail(HIPFIND_BAD_DATA, "the code object %s does not match its digest", id.c_str());
            return rows[0].text("code");
        };
        return open_invoker(std::move(plan), fetch_code, device_, std::move(provenance));
    }

    const Selector device_;
    const Database database_;
    bool has_digests_and_families_;
    // The rows of the stored devices whose kernels run on this one, best first.
    std::vector<std::string> device_ids_;
    size_t first_family_;
};

int hipfind_bundle_open(const char* path, const char* device, hipfind_bundle** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        *made = reading(required(path, "the path"), "a bundle", [&] { return new hipfind_bundle(path, device); });
        return HIPFIND_OK;
    });
}

void hipfind_bundle_close(hipfind_bundle* bundle) { delete bundle; }

const char* hipfind_bundle_key(const hipfind_bundle* bundle, size_t index) {
    return bundle && index < bundle->keys.size() ? bundle->keys[index].c_str() : nullptr;
}

int hipfind_bundle_find(hipfind_bundle* bundle, const char* network_config, const hipfind_terms* terms, hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        *made = reading(required(bundle, "the bundle")->path.c_str(), "a bundle", [&] {
            return bundle->find(required(network_config, "the network config"), terms ? *terms : hipfind_terms{});
        });
        return HIPFIND_OK;
    });
}

int hipfind_bundle_find_family(hipfind_bundle* bundle, const char* family, const int64_t* sizes, size_t size_count,
                               const hipfind_terms* terms, hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        required(sizes, "sizes");
        *made = reading(required(bundle, "the bundle")->path.c_str(), "a bundle", [&] {
            return bundle->find_family(required(family, "the family"), {sizes, sizes + size_count}, terms ? *terms : hipfind_terms{});
        });
        return HIPFIND_OK;
    });
}
