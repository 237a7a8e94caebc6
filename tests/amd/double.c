// A test double of libamdhip64 with two gfx942 devices, for the real hip-python to call.
// Device memory is host memory. Kernels do not run: each launch goes to a checker that the test sets.
// Time is simulated, on one queue: a call takes the host 5 us, a launch takes the device 7, and a fill 1 per 3 MB.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, BAD_VALUE, OUT_OF_MEMORY, BAD_DEVICE = 101, BAD_IMAGE = 200, BAD_HANDLE = 400, NOT_READY = 600 };
enum { SPOILS_CAPTURE = 900, PCI_CHIP_ID = 10020, RELAXED_CAPTURE = 2, MAPPED = 2 };

typedef struct { const char* image; int device; } Module;
typedef struct { Module* module; char* name; } Function;

int (*double_checker)(const char* image, const char* name, const unsigned* shape, void* stream, void** params);
double double_host_us;
unsigned double_event_flags;
int double_chip_id = 0x74a1;  // 0 makes it an older runtime, which does not know the attribute
int double_modules, double_allocations;  // how many are alive
void* double_captured_stream;           // while one is, loading and allocating need the relaxed mode
static int last_error;
static double device_us;
static __thread int current_device, capture_mode;

static double queue(double duration_us) {
    double_host_us += 5;
    return device_us = (device_us > double_host_us ? device_us : double_host_us) + duration_us;
}

static int spoils_capture(void) { return double_captured_stream && capture_mode != RELAXED_CAPTURE; }

const char* hipGetErrorName(int error) {
    switch (error) {
        case BAD_VALUE: return "hipErrorInvalidValue";
        case OUT_OF_MEMORY: return "hipErrorOutOfMemory";
        case BAD_DEVICE: return "hipErrorInvalidDevice";
        case BAD_IMAGE: return "hipErrorInvalidImage";
        default: return "hipErrorUnknown";
    }
}

int hipThreadExchangeStreamCaptureMode(int* mode) {
    const int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return SUCCESS;
}

int hipStreamIsCapturing(void* stream, int* state) { *state = stream && stream == double_captured_stream; return SUCCESS; }
int hipRuntimeGetVersion(int* version) { *version = 60342134; return SUCCESS; }
int hipGetLastError(void) { int error = last_error; last_error = SUCCESS; return error; }
int hipGetDeviceCount(int* count) { *count = 2; return SUCCESS; }
int hipGetDevice(int* device) { *device = current_device; return SUCCESS; }
int hipSetDevice(int device) { current_device = device; return SUCCESS; }

// The offsets are those of hipDeviceProp_tR0600, whose header the ROCm of conda-forge does not have.
int hipGetDevicePropertiesR0600(char* properties, int device) {
    if (device > 1) return BAD_DEVICE;
    memset(properties, 0, 1472);
    strcpy(properties, "Test Double");
    *(size_t*)(properties + 288) = (size_t)1 << 37;  // totalGlobalMem
    *(size_t*)(properties + 296) = 65536;            // sharedMemPerBlock
    *(int*)(properties + 308) = 64;                  // warpSize
    *(int*)(properties + 388) = 304;                 // multiProcessorCount
    *(int*)(properties + 584) = 0x10 + device;       // pciBusID
    *(int*)(properties + 592) = 0xbeef;              // pciDomainID, so that no real card has this address
    *(int*)(properties + 616) = 1 << 22;             // l2CacheSize
    strcpy(properties + 1160, "gfx942:sramecc+:xnack-");
    return SUCCESS;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
    if (attribute != PCI_CHIP_ID || !double_chip_id) return last_error = BAD_VALUE;
    *value = double_chip_id;
    return SUCCESS;
}

int hipMalloc(void** address, size_t size) {
    if (spoils_capture()) return last_error = SPOILS_CAPTURE;
    if (posix_memalign(address, 256, size)) return last_error = OUT_OF_MEMORY;
    ++double_allocations;
    return SUCCESS;
}

int hipFree(void* address) {
    if (spoils_capture()) return last_error = SPOILS_CAPTURE;
    --double_allocations;
    free(address);
    return SUCCESS;
}

int hipHostMalloc(void** address, size_t size, unsigned flags) { return flags == MAPPED ? hipMalloc(address, size) : BAD_VALUE; }
int hipHostFree(void* address) { return hipFree(address); }

int hipMemcpy(void* to, const void* from, size_t size, int kind) { memcpy(to, from, size); return SUCCESS; }

int hipMemsetAsync(void* address, int byte, size_t size, void* stream) {
    if (size < 1 << 20) memset(address, byte, size);  // a larger one would only slow the tests
    queue(size / 3e6);
    return SUCCESS;
}

int hipModuleLoadData(Module** module, const char* image) {
    if (memcmp(image, "\177ELF", 4)) return last_error = BAD_IMAGE;
    if (spoils_capture()) return last_error = SPOILS_CAPTURE;
    ++double_modules;
    *module = malloc(sizeof(Module));
    **module = (Module){image, current_device};
    return SUCCESS;
}

int hipModuleUnload(Module* module) { --double_modules; free(module); return SUCCESS; }

int hipModuleGetFunction(Function** function, Module* module, const char* name) {
    *function = malloc(sizeof(Function));
    **function = (Function){module, strdup(name)};
    return SUCCESS;
}

int hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned lds, void* stream, void** params, void** extra) {
    if (function->module->device != current_device || extra) return BAD_HANDLE;
    const unsigned shape[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, lds};
    queue(7);
    return double_checker ? double_checker(function->module->image, function->name, shape, stream, params) : SUCCESS;
}

int hipDeviceSynchronize(void) { double_host_us = queue(0); return SUCCESS; }
int hipStreamSynchronize(void* stream) { return hipDeviceSynchronize(); }

int hipEventCreateWithFlags(double** event, unsigned flags) {
    *event = calloc(1, sizeof(double));
    double_event_flags = flags;
    return SUCCESS;
}

int hipEventRecord(double* event, void* stream) { *event = queue(0); return SUCCESS; }
int hipEventQuery(double* event) { return *event <= double_host_us ? SUCCESS : NOT_READY; }

int hipEventElapsedTime(float* ms, double* start, double* stop) {
    *ms = (*stop - *start) / 1000;
    return hipEventQuery(stop);
}
