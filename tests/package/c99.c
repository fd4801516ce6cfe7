/* A strict C99 program that uses the library. */
#include <pinned.h>
#include <stdio.h>
#include <string.h>

static pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);

int main(void) {
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_pool_t *pool = NULL;
  void *block = NULL;
  char version[32];
  sprintf(version, "%d.%d.%d", PINNED_VERSION_MAJOR, PINNED_VERSION_MINOR, PINNED_VERSION_PATCH);
  if (pinned_version() != PINNED_VERSION || strcmp(pinned_version_string(), version) != 0) return 2;
  if (pinned_pool_create(&config, &pool) || pinned_pool_acquire(pool, 1000, &block) || pinned_memset(block, 7, 1000) ||
      pinned_pool_stats(pool, &stats) || ((char *)block)[999] != 7 || pinned_free(block) || pinned_pool_destroy(pool)) {
    fprintf(stderr, "%s\n", pinned_last_error());
    return 1;
  }
  return stats.requested_bytes != 1000 || pinned_free(block) != PINNED_ERR_DOUBLE_FREE;
}
