/* hipfind's launcher: runs an invoker on the caller's pointers and stream. It needs neither Python nor PyTorch.
 *
 * A function that returns an int gives a hipfind_status, and hipfind_last_error() then says what went wrong. Any thread
 * may call any function at any time, on shared objects too. Nothing that a caller passes need outlive the call.
 *
 * `sizes` are all the lengths of the problem's x, and NULL stands for those that the invoker was opened for. A family's
 * invoker takes any that meet its conditions, and another invoker only its own.
 * `stream` is a hipStream_t or a cudaStream_t of the invoker's device, and NULL is the default stream.
 */
#ifndef HIPFIND_H
#define HIPFIND_H

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(HIPFIND_BUILDING)
#define HIPFIND_API __declspec(dllexport)
#elif defined(_WIN32)
#define HIPFIND_API __declspec(dllimport)
#else
#define HIPFIND_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    HIPFIND_OK = 0,
    HIPFIND_OUTSIDE_CONDITIONS = 1, /* The family's invoker does not hold at these sizes. */
    HIPFIND_MISALIGNED = 2,         /* A tensor or the workspace does not start where the kernels need it to. */
    HIPFIND_BAD_ARGUMENT = 3,
    HIPFIND_BAD_DATA = 4,     /* The text or file is damaged, or is not one that this version reads. */
    HIPFIND_WRONG_DEVICE = 5, /* The device is missing, or is not of the architecture that the code was built for. */
    HIPFIND_OUT_OF_MEMORY = 6,
    HIPFIND_DEVICE_ERROR = 7, /* The driver reported a failure. After no other status has anything been launched. */
    HIPFIND_NOT_FOUND = 8     /* There is no such file, code object or result. */
} hipfind_status;

enum { HIPFIND_WORKSPACE_ALIGNMENT = 256, HIPFIND_MAX_RANK = 16 };

typedef struct hipfind_invoker hipfind_invoker;
typedef struct hipfind_bundle hipfind_bundle;
typedef struct hipfind_prepared hipfind_prepared;

/* The message of this thread's last failure. It lasts until the next one. */
HIPFIND_API const char* hipfind_last_error(void);

/* ---- Opening an invoker ----
 *
 * `device` is "hip:N", "cuda:N" or "cpu". These functions check it, and load the code on it.
 * A file or an answer holds machine code, so open only those that you would trust as a program.
 */

/* From a file that Invoker.save wrote, or from that file's bytes. */
HIPFIND_API int hipfind_invoker_open(const char* path, const char* device, hipfind_invoker** made);
HIPFIND_API int hipfind_invoker_open_bytes(const void* bytes, size_t size, const char* device, hipfind_invoker** made);

/* The reply to GET /v1/code/{id}. It must last until the fetcher is called again, or the invoker is made. */
typedef struct {
    const void* bytes;
    size_t size;
    const char* digest; /* the Repr-Digest header, or NULL to leave that check out */
} hipfind_fetched;

/* Gets a code object, whose id has only letters and digits. Returns 0 on success. */
typedef int (*hipfind_fetcher)(const char* code_id, hipfind_fetched* fetched, void* context);

/* The winner of the service's answer to POST /v1/find. If that is an error, it gives HIPFIND_NOT_FOUND and the cause. */
HIPFIND_API int hipfind_invoker_from_answer(const char* json, size_t json_size, hipfind_fetcher fetch, void* context,
                                            const char* device, hipfind_invoker** made);

/* ---- Bundles ---- */

/* What a lookup asks of its kernels. All zeros, like NULL, asks for the fastest. */
typedef struct {
    int limits_workspace; /* whether the next field counts */
    size_t workspace_limit_bytes;
    size_t alignment_bytes; /* rules out kernels that need more of a tensor's address */
    int deterministic;
    int constant_weights; /* ranks without the launches that hipfind_prepare does once */
} hipfind_terms;

/* Opens what a bundle holds for the device's architecture. Its invokers outlive it. */
HIPFIND_API int hipfind_bundle_open(const char* path, const char* device, hipfind_bundle** made);
HIPFIND_API void hipfind_bundle_close(hipfind_bundle* bundle);

/* Its network configs, and then its families, which have * for each open length. NULL past the last. */
HIPFIND_API const char* hipfind_bundle_key(const hipfind_bundle* bundle, size_t index);

/* The problem's own winner, or else the best invoker of its family that holds at its sizes. */
HIPFIND_API int hipfind_bundle_find(hipfind_bundle* bundle, const char* network_config, const hipfind_terms* terms,
                                    hipfind_invoker** made);

/* The best invoker of a family that holds at these sizes. */
HIPFIND_API int hipfind_bundle_find_family(hipfind_bundle* bundle, const char* family, const int64_t* sizes,
                                           size_t size_count, const hipfind_terms* terms, hipfind_invoker** made);

/* ---- Making an invoker from its parts, and keeping it ---- */

/* A code object, under the id by which the invoker's launches name it. */
typedef struct {
    const char* id;
    const void* bytes;
    size_t size;
} hipfind_code;

/* From an invoker's JSON. `device` numbers a GPU as its runtime does, and is 0 for the cpu. No GPU is touched.
 * Such an invoker has no sizes of its own: a family's needs them in every call, and any other ignores them. */
HIPFIND_API int hipfind_invoker_create(const char* json, size_t json_size, const hipfind_code* codes, size_t code_count,
                                       int device, hipfind_invoker** made);

/* An invoker starts with one reference, and is freed with its last. Its queued and captured launches stay valid. */
HIPFIND_API void hipfind_invoker_retain(hipfind_invoker* invoker);
HIPFIND_API void hipfind_invoker_release(hipfind_invoker* invoker);

/* Checks the device and loads the code, which the first launch does otherwise. Invokers share code that is equal. */
HIPFIND_API int hipfind_load(hipfind_invoker* invoker);

/* Code stays loaded, since a captured graph may outlive its invoker. This unloads all that no invoker refers to, and is
 * for a caller who knows that no graph and no queued launch needs it. */
HIPFIND_API void hipfind_unload_unused_code(void);

/* ---- Launching ---- */

HIPFIND_API int hipfind_workspace_bytes(const hipfind_invoker* invoker, const int64_t* sizes, size_t size_count,
                                        size_t* bytes);

/* Queues the launches. `tensors` and `scalars` are in the order of the queries below. With NULL for `scalars`, they have
 * their defaults. `prepared` may be NULL. Once the code is loaded, this allocates nothing and, on a GPU, takes no lock. */
HIPFIND_API int hipfind_launch(hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors,
                               const double* scalars, void* workspace, const hipfind_prepared* prepared, void* stream);

/* One launch, as a driver would get it. The pointers last until the visitor returns. */
typedef struct {
    const char* code_id;
    const char* kernel;
    uint32_t grid[3], block[3], lds_bytes;
    size_t argument_count;
    void* const* arguments;
    const uint32_t* argument_sizes;
} hipfind_launch_form;

typedef void (*hipfind_visitor)(const hipfind_launch_form* launch, void* context);

/* Shows `visit` each launch that hipfind_launch would queue, and touches no device. It serves emulators and debugging.
 * Only a driver can encode a tensor map, so such an argument starts with the plain address. */
HIPFIND_API int hipfind_dry_run(const hipfind_invoker* invoker, const int64_t* sizes, size_t size_count,
                                void* const* tensors, const double* scalars, void* workspace, hipfind_visitor visit,
                                void* context);

/* ---- Weights that do not change ---- */

/* Runs the launches that depend on the weights alone into device memory of its own, and waits for them. Only the tensors
 * that `is_prepared_from` marks are read, and the workspace may be NULL. A launch that is given the result leaves those
 * launches out, unless its sizes would have them do something else. A stream that is being captured is refused. */
HIPFIND_API int hipfind_prepare(hipfind_invoker* invoker, const int64_t* sizes, size_t size_count, void* const* tensors,
                                void* workspace, void* stream, hipfind_prepared** made);

/* As hipfind_workspace_bytes, for a launch that is given `prepared`. That often needs no workspace. */
HIPFIND_API int hipfind_prepared_workspace_bytes(const hipfind_prepared* prepared, const int64_t* sizes,
                                                 size_t size_count, size_t* bytes);

/* Keep it for as long as a captured graph uses it. */
HIPFIND_API void hipfind_prepared_release(hipfind_prepared* prepared);

/* ---- Queries. A string lasts as long as its invoker, and an index past the end gives NULL. ---- */

typedef struct {
    const char* name;
    const char* dtype;  /* such as "fp16" */
    const char* access; /* "in", "out" or "inout" */
    size_t alignment_bytes;
    size_t span_bytes; /* from the first element to the end of the last */
    int is_prepared_from;
    int rank;
    int64_t lengths[HIPFIND_MAX_RANK];
    int64_t strides[HIPFIND_MAX_RANK]; /* in elements */
} hipfind_tensor_form;

/* NULL where the source does not say. */
HIPFIND_API const char* hipfind_network_config(const hipfind_invoker* invoker);
HIPFIND_API const char* hipfind_solver(const hipfind_invoker* invoker);

HIPFIND_API const char* hipfind_backend(const hipfind_invoker* invoker); /* "hip", "cuda" or "cpu" */
HIPFIND_API const char* hipfind_arch(const hipfind_invoker* invoker);    /* such as "gfx1100" */
HIPFIND_API size_t hipfind_size_count(const hipfind_invoker* invoker);   /* 0 unless it is a family's */
HIPFIND_API int hipfind_prepares(const hipfind_invoker* invoker);        /* whether preparing saves a launch */

HIPFIND_API size_t hipfind_tensor_count(const hipfind_invoker* invoker);
HIPFIND_API const char* hipfind_tensor_name(const hipfind_invoker* invoker, size_t index);
HIPFIND_API int hipfind_tensor(const hipfind_invoker* invoker, size_t index, const int64_t* sizes, size_t size_count,
                               hipfind_tensor_form* form);

HIPFIND_API size_t hipfind_scalar_count(const hipfind_invoker* invoker);
HIPFIND_API const char* hipfind_scalar_name(const hipfind_invoker* invoker, size_t index);
HIPFIND_API const double* hipfind_scalar_defaults(const hipfind_invoker* invoker);

#ifdef __cplusplus
}
#endif
#endif
