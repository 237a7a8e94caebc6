// Failures. Inside the library they are exceptions, which the C interface turns into a status and a message.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <exception>
#include <new>

#include "hipfind.h"

namespace hipfind {

inline thread_local char last_error[1024];

struct Failure {
    hipfind_status status;
};

// Sets this thread's message, as printf would.
[[noreturn, gnu::format(printf, 2, 3)]] inline void fail(hipfind_status status, const char* format, ...) {
    char message[sizeof last_error];  // the last message may be one of the arguments
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    std::snprintf(last_error, sizeof last_error, "%s", message);
    throw Failure{status};
}

// For the failures that callers meet in the normal course of things, where an exception would cost too much.
[[gnu::format(printf, 2, 3)]] inline hipfind_status refuse(hipfind_status status, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

// Runs the body of a function of the C interface.
template <class Body>
int guarded(Body body) noexcept {
    try {
        return body();
    } catch (const Failure& failure) {
        return failure.status;
    } catch (const std::bad_alloc&) {
        return refuse(HIPFIND_OUT_OF_MEMORY, "the host is out of memory");
    } catch (const std::exception& error) {
        return refuse(HIPFIND_BAD_DATA, "%s", error.what());
    }
}

template <class Pointer>
Pointer required(Pointer pointer, const char* name) {
    if (!pointer) fail(HIPFIND_BAD_ARGUMENT, "%s is NULL", name);
    return pointer;
}

}  // namespace hipfind
