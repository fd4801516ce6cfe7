// A plug-in that is linked against the driver, and hands out the calls as the linker has bound them.
#include "calls.hpp"

#define X(field, name, version, suffix, per_thread_suffix, ...)                                                        \
  extern "C" int name##suffix(__VA_ARGS__);                                                                            \
  extern "C" int name##suffix##per_thread_suffix(__VA_ARGS__);
WRAPPED_CALLS(X)
#undef X

extern "C" void get_calls(Calls *calls, bool per_thread) {
#define X(field, name, version, suffix, per_thread_suffix, ...)                                                        \
  calls->field = per_thread ? name##suffix##per_thread_suffix : name##suffix;
  WRAPPED_CALLS(X)
#undef X
}
