// Gives `calls.h` C linkage, so that a definition that differs from it does not compile.
#pragma once

#include <cstdint>

extern "C" {
#include "calls.h"
}

// Marks a function that Python calls. Everything else stays hidden.
#define SPECSTEP_EXPORT extern "C" __attribute__((visibility("default")))

// The build defines both values. They are weak because each source of a library has a copy.
SPECSTEP_EXPORT __attribute__((weak)) uint32_t header_checksum() { return SPECSTEP_CHECKSUM; }
SPECSTEP_EXPORT __attribute__((weak)) const char* library_name() { return SPECSTEP_LIBRARY; }
