void *acquire_or_dump(pinned_pool_t *pool, size_t size, const char *path, std::string *why) {
  void *block;
  if (pinned_pool_acquire(pool, size, &block) != PINNED_OK) {
    *why = pinned_last_error();
    if (pinned_dump(path) == PINNED_OK) *why += std::string("; see pinnedctl report ") + path;
  }
  return block;
}
