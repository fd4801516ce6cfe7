/* Uses a pool with a spare thread while the loader's lock is held. The thread logs meanwhile. */
#include <pinned.h>
#include <poll.h>
#include <stdlib.h>

static void ignore(uint32_t level, const char *message, void *data) { (void)level, (void)message, (void)data; }

__attribute__((constructor)) static void use_a_pool(void) {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  pinned_stats_t stats = PINNED_INIT(pinned_stats_t);
  pinned_pool_t *pool;
  config.spare_bytes = 2 << 20;
  if (pinned_set_log_callback(ignore, NULL) || pinned_pool_create(&config, &pool)) abort();
  while (stats.held_bytes == 0)
    if (poll(NULL, 0, 1) < 0 || pinned_pool_stats(pool, &stats)) abort();
  if (pinned_pool_destroy(pool) || pinned_set_log_callback(NULL, NULL)) abort();
}
