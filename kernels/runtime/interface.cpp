// The functions of hipfind.h that concern one invoker.
#include <algorithm>

#include "errors.hpp"
#include "invoker.hpp"

using namespace hipfind;

namespace {

// Runs `body` on the values of an invoker's formulas at these sizes.
template <class Body>
int at_sizes(const hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, Body body) {
    return guarded([&]() -> hipfind_status {
        const Plan& plan = required(invoker, "the invoker")->plan;
        if (const std::vector<int64_t>& own = invoker->own_sizes; !own.empty()) {
            if (!sizes) sizes = own.data(), size_count = own.size();
            else if (!plan.is_family && !std::equal(own.begin(), own.end(), sizes, sizes + size_count))
                return refuse(HIPFIND_OUTSIDE_CONDITIONS, "this invoker is for one size only, and was given another");
        }
        int64_t* const values = static_cast<int64_t*>(__builtin_alloca(sizeof(int64_t) * (plan.formulas.places() + 1)));
        if (plan.evaluate(sizes, size_count, values)) return body(values);
        if (size_count != plan.formulas.inputs)
            return refuse(HIPFIND_OUTSIDE_CONDITIONS, "this invoker takes %zu sizes, not %zu", plan.formulas.inputs, size_count);
        return refuse(HIPFIND_OUTSIDE_CONDITIONS, "the sizes are outside this invoker's conditions");
    });
}

}  // namespace

const char* hipfind_last_error(void) { return last_error; }

int hipfind_invoker_create(const char* json, size_t json_size, const hipfind_code* codes, size_t code_count, int device,
                           hipfind_invoker** made) {
    return guarded([&] {
        *required(made, "made") = nullptr;
        const auto fetch_code = [&](const std::string& id) {
            for (size_t index = 0; index < code_count; ++index) {
                const hipfind_code& code = required(codes, "codes")[index];
                if (id == required(code.id, "a code object's id"))
                    return std::string(static_cast<const char*>(required(code.bytes, "a code object")), code.size);
            }
            fail(HIPFIND_BAD_ARGUMENT, "the code object %s was not given", id.c_str());
        };
        *made = new hipfind_invoker(Plan(Json::parse({required(json, "json"), json_size}, "the invoker")), fetch_code, device);
        return HIPFIND_OK;
    });
}

void hipfind_invoker_retain(hipfind_invoker* invoker) {
    if (invoker) invoker->retain();
}

void hipfind_invoker_release(hipfind_invoker* invoker) {
    if (invoker) invoker->release();
}

int hipfind_load(hipfind_invoker* invoker) {
    return guarded([&] {
        required(invoker, "the invoker")->load();
        return HIPFIND_OK;
    });
}

void hipfind_unload_unused_code(void) {
    guarded([] {
        const std::lock_guard alone(loading_lock());
        Device::unload_unused_code();
        return HIPFIND_OK;
    });
}

int hipfind_workspace_bytes(const hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, size_t* bytes) {
    return at_sizes(invoker, sizes, size_count, [&](Values values) {
        *required(bytes, "bytes") = invoker->plan.workspace_bytes(values);
        return HIPFIND_OK;
    });
}

int hipfind_launch(hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors,
                   const double* scalars, void* workspace, const hipfind_prepared* prepared, void* stream) {
    return at_sizes(invoker, sizes, size_count,
                    [&](Values values) { return invoker->launch({values, tensors, scalars, workspace, stream}, prepared); });
}

int hipfind_dry_run(const hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors,
                    const double* scalars, void* workspace, hipfind_visitor visit, void* context) {
    return at_sizes(invoker, sizes, size_count, [&](Values values) {
        return invoker->dry_run({values, tensors, scalars, workspace, nullptr}, required(visit, "visit"), context);
    });
}

int hipfind_prepare(hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors, void* workspace,
                    void* stream, hipfind_prepared** made) {
    if (made) *made = nullptr;
    return at_sizes(invoker, sizes, size_count, [&](Values values) {
        required(made, "made");
        auto prepared = std::make_unique<hipfind_prepared>(*invoker);
        const hipfind_status status = invoker->prepare({values, tensors, nullptr, workspace, stream}, *prepared);
        if (status == HIPFIND_OK) *made = prepared.release();
        return status;
    });
}

int hipfind_prepared_workspace_bytes(const hipfind_prepared* prepared, const int64_t* sizes, size_t size_count, size_t* bytes) {
    if (!prepared) return refuse(HIPFIND_BAD_ARGUMENT, "prepared is NULL");
    return at_sizes(&prepared->invoker, sizes, size_count, [&](Values values) {
        *required(bytes, "bytes") = prepared->workspace_bytes(values);
        return HIPFIND_OK;
    });
}

void hipfind_prepared_release(hipfind_prepared* prepared) { delete prepared; }

const char* hipfind_network_config(const hipfind_invoker* invoker) {
    return invoker && !invoker->network_config.empty() ? invoker->network_config.c_str() : nullptr;
}

const char* hipfind_solver(const hipfind_invoker* invoker) {
    return invoker && !invoker->solver.empty() ? invoker->solver.c_str() : nullptr;
}

const char* hipfind_backend(const hipfind_invoker* invoker) { return invoker ? invoker->plan.backend.c_str() : nullptr; }
const char* hipfind_arch(const hipfind_invoker* invoker) { return invoker ? invoker->plan.arch.c_str() : nullptr; }
size_t hipfind_size_count(const hipfind_invoker* invoker) { return invoker ? invoker->plan.formulas.inputs : 0; }
int hipfind_prepares(const hipfind_invoker* invoker) { return invoker && !invoker->plan.prepared_parts.empty(); }
size_t hipfind_tensor_count(const hipfind_invoker* invoker) { return invoker ? invoker->plan.tensors.size() : 0; }
size_t hipfind_scalar_count(const hipfind_invoker* invoker) { return invoker ? invoker->plan.scalar_names.size() : 0; }

const char* hipfind_tensor_name(const hipfind_invoker* invoker, size_t index) {
    return index < hipfind_tensor_count(invoker) ? invoker->plan.tensors[index].name.c_str() : nullptr;
}

const char* hipfind_scalar_name(const hipfind_invoker* invoker, size_t index) {
    return index < hipfind_scalar_count(invoker) ? invoker->plan.scalar_names[index].c_str() : nullptr;
}

const double* hipfind_scalar_defaults(const hipfind_invoker* invoker) {
    return invoker ? invoker->plan.scalar_defaults.data() : nullptr;
}

int hipfind_tensor(const hipfind_invoker* invoker, size_t index, const int64_t* sizes, size_t size_count,
                   hipfind_tensor_form* form) {
    return at_sizes(invoker, sizes, size_count, [&](Values values) {
        if (index >= hipfind_tensor_count(invoker)) return refuse(HIPFIND_BAD_ARGUMENT, "the invoker has no tensor %zu", index);
        const Tensor& tensor = invoker->plan.tensors[index];
        *required(form, "form") = {};
        form->name = tensor.name.c_str();
        form->dtype = tensor.dtype.c_str();
        form->access = tensor.access.c_str();
        form->alignment_bytes = tensor.alignment_bytes;
        form->is_prepared_from = tensor.is_used_in_preparing;
        form->rank = int(tensor.lengths.size());
        size_t last = 0;
        for (int axis = 0; axis < form->rank; ++axis) {
            form->lengths[axis] = tensor.lengths[axis](values);
            form->strides[axis] = tensor.strides[axis](values);
            last += size_t(form->lengths[axis] - 1) * size_t(form->strides[axis]);
        }
        form->span_bytes = (last + 1) * tensor.element_bytes;
        return HIPFIND_OK;
    });
}
