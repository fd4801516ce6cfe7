int32_t show(uint64_t done, uint64_t total, void *percent) {
  *static_cast<int *>(percent) = int(100 * done / total);
  return 0; // Anything else cancels.
}

void *make_cache(size_t blocks, size_t block_size, int *percent) {
  pinned_alloc_options_t options = PINNED_INIT(pinned_alloc_options_t);
  options.block_size = block_size;
  options.flags = PINNED_SHAREABLE;
  options.progress = show;
  options.progress_data = percent;
  void *cache;
  TRY(pinned_alloc_with(blocks * block_size, &options, &cache));
  return cache;
}

// Each move names a block of the host's cache, and its place on the GPU.
void restore(pinned_copier_t *copier, char *device, const char *cache, size_t block_size,
             const std::vector<std::pair<size_t, size_t>> &moves, cudaStream_t stream) {
  std::vector<pinned_copy_t> copies;
  for (const auto &[from, to] : moves) copies.push_back({device + to * block_size, cache + from * block_size, block_size});
  TRY(pinned_copy_batch(copier, copies.data(), copies.size(), stream));
}

char *attach(const pinned_export_t &received) {
  pinned_register_options_t options = PINNED_INIT(pinned_register_options_t);
  options.block_size = received.block_size;
  void *region; // It lasts until pinned_unregister.
  TRY(pinned_import(received.fd, &options, &region, nullptr));
  close(received.fd);
  return static_cast<char *>(region) + received.offset;
}
