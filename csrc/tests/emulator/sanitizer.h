// What AddressSanitizer must be told. Without it, all of this does nothing.
#pragma once

#include <cstddef>

#ifdef LAPA2_SANITIZED
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

namespace emulator {

#ifdef LAPA2_SANITIZED
constexpr auto leave_stack = __sanitizer_start_switch_fiber;
constexpr auto enter_stack = __sanitizer_finish_switch_fiber;
constexpr auto forbid_access = __asan_poison_memory_region;
constexpr auto allow_access = __asan_unpoison_memory_region;
#else
inline void leave_stack(void**, const void*, size_t) {}
inline void enter_stack(void*, const void**, size_t*) {}
inline void forbid_access(const void*, size_t) {}
inline void allow_access(const void*, size_t) {}
#endif

}  // namespace emulator
