struct Tensor {
  void *memory; // on a GPU or on the host
  size_t size;
  size_t shard;
  uint64_t offset;
};

std::vector<pinned_file_copy_t> entries_for(const std::vector<Tensor> &tensors, const std::vector<int> &shards) {
  std::vector<pinned_file_copy_t> copies;
  for (const Tensor &tensor : tensors)
    copies.push_back({tensor.memory, tensor.size, tensor.offset, shards[tensor.shard], 0});
  return copies;
}

void load(const std::vector<Tensor> &tensors, const std::vector<int> &shards, cudaStream_t stream) {
  pinned_copier_t *copier;
  TRY(pinned_copier_create(nullptr, &copier));
  const std::vector<pinned_file_copy_t> copies = entries_for(tensors, shards);
  TRY(pinned_read_files(copier, copies.data(), copies.size(), nullptr, stream));
  TRY(pinned_copier_destroy(copier)); // It waits for the last copies.
}

struct Status {
  std::atomic<int> percent{0};
  std::atomic<bool> cancelled{false};
};

bool try_load(pinned_copier_t *copier, const std::vector<pinned_file_copy_t> &copies, Status *status,
              cudaStream_t stream) {
  pinned_file_options_t options = PINNED_INIT(pinned_file_options_t);
  options.flags = PINNED_DROP_CACHE;
  options.progress_data = status;
  options.progress = [](uint64_t done, uint64_t total, void *data) -> int32_t {
    Status *shared = static_cast<Status *>(data);
    shared->percent = int(100 * done / total);
    return shared->cancelled;
  };
  return pinned_read_files(copier, copies.data(), copies.size(), &options, stream) == PINNED_OK;
}

bool save(pinned_copier_t *copier, const std::vector<Tensor> &tensors, const std::vector<int> &shards,
          cudaStream_t stream) {
  const std::vector<pinned_file_copy_t> copies = entries_for(tensors, shards);
  TRY(pinned_write_files(copier, copies.data(), copies.size(), nullptr, stream));
  // The tensors may change from here on. The data may still be only in the page cache.
  return std::all_of(shards.begin(), shards.end(), [](int fd) { return fdatasync(fd) == 0; });
}
