// Marks a function that Python calls through ctypes. Everything else stays hidden.
#pragma once

#define SPECSTEP_EXPORT extern "C" __attribute__((visibility("default")))
