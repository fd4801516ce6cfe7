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

// Each layer is one tensor of [2][device_blocks][piece] bytes: the keys, then the values.
pinned_layout_t *vllm_layout(pinned_copier_t *copier, char *cache, size_t host_blocks, const std::vector<char *> &layers,
                             size_t device_blocks, size_t piece) {
  const size_t host_block = 2 * layers.size() * piece;
  std::vector<pinned_plane_t> planes;
  for (char *layer : layers)
    for (size_t half : {0, 1})
      planes.push_back({cache + planes.size() * piece, host_block, layer + half * device_blocks * piece, piece, piece});
  pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
  config.planes = planes.data(), config.plane_count = planes.size();
  config.host_blocks = host_blocks, config.device_blocks = device_blocks;
  pinned_layout_t *layout;
  TRY(pinned_layout_create(copier, &config, &layout));
  return layout;
}

void swap_in(pinned_layout_t *layout, const std::vector<int64_t> &from, const std::vector<int64_t> &to, cudaStream_t stream) {
  pinned_blocks_t blocks = PINNED_INIT(pinned_blocks_t);
  blocks.host_ids = from.data(), blocks.device_ids = to.data(), blocks.count = from.size();
  TRY(pinned_upload_blocks(layout, &blocks, stream));
}

// `arrays` has the keys and the values of each layer in turn, each of [device_tokens][token] bytes.
pinned_layout_t *token_layout(pinned_copier_t *copier, char *cache, size_t host_tokens, const std::vector<char *> &arrays,
                              size_t device_tokens, size_t token) {
  std::vector<pinned_plane_t> planes;
  for (char *array : arrays) planes.push_back({cache + planes.size() * host_tokens * token, token, array, token, token});
  pinned_layout_config_t config = PINNED_INIT(pinned_layout_config_t);
  config.planes = planes.data(), config.plane_count = planes.size();
  config.host_blocks = host_tokens, config.device_blocks = device_tokens;
  pinned_layout_t *layout;
  TRY(pinned_layout_create(copier, &config, &layout));
  return layout;
}

// Both arrays of indices are in GPU memory.
void save_layer(pinned_layout_t *layout, size_t layer, const int32_t *from, const int32_t *to, size_t tokens,
                cudaStream_t stream) {
  pinned_blocks_t blocks = PINNED_INIT(pinned_blocks_t);
  blocks.host_ids = to, blocks.device_ids = from, blocks.count = tokens, blocks.id_size = sizeof(int32_t);
  blocks.first_plane = 2 * layer, blocks.plane_count = 2;
  TRY(pinned_download_blocks(layout, &blocks, stream));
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
