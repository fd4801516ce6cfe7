/* Another preloaded library. It wraps dlsym, a call of the C library, and a call of the driver, and prints what it
 * sees. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FUNCTION(variable, address) (*(void **)&(variable) = (address))

typedef void *(*lookup_t)(void *, const char *);

static lookup_t libc_dlsym(void) {
  lookup_t found;
  if (!FUNCTION(found, dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5")))
    FUNCTION(found, dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17"));
  return found;
}

/* It adds a symbol that no library has. */
void *dlsym(void *handle, const char *name) {
  static int added;
  lookup_t next;
  FUNCTION(next, libc_dlsym()(RTLD_NEXT, "dlsym"));
  return strcmp(name, "added_by_the_neighbour") == 0 ? &added : next(handle, name);
}

/* If RTLD_NEXT were taken from another library's place, this would find itself. */
pid_t getppid(void) {
  pid_t (*next)(void);
  FUNCTION(next, dlsym(RTLD_NEXT, "getppid"));
  return next == getppid ? -1 : next();
}

/* It finds the driver's function by its handle, which leads through any wrapper of dlsym before it. */
int cuMemcpyHtoD_v2(void *to, const void *from, size_t size) {
  int (*next)(void *, const void *, size_t);
  FUNCTION(next, dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyHtoD_v2"));
  printf("the neighbour saw %zu bytes\n", size);
  fflush(stdout);
  return next(to, from, size);
}
