/* Pulls the static library into a shared object, which then offers its functions. */
#include <pinned.h>

unsigned plugin_version(void) { return pinned_version(); }
