/* Uses the library on a thread, closes it, and only then lets the thread end. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>

static void *library;
static pthread_barrier_t barrier;

static void *work(void *failed) {
  int (*allocate)(size_t, unsigned, void **), (*release)(void *);
  void *block = NULL;
  *(void **)&allocate = dlsym(library, "pinned_alloc");
  *(void **)&release = dlsym(library, "pinned_free");
  *(int *)failed = !allocate || !release || allocate(100, 0, &block) || release(block);
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
  return NULL;
}

int main(int count, char **arguments) {
  pthread_t thread;
  int failed = 1;
  if (count != 2 || !(library = dlopen(arguments[1], RTLD_NOW))) return 2;
  if (pthread_barrier_init(&barrier, NULL, 2) || pthread_create(&thread, NULL, work, &failed)) return 3;
  pthread_barrier_wait(&barrier);
  if (dlclose(library)) return 4;
  pthread_barrier_wait(&barrier);
  return pthread_join(thread, NULL) || failed;
}
