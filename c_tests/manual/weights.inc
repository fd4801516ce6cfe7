struct Tensor {
  void *device;
  uint64_t offset;
  size_t size;
};

void load(int fd, const std::vector<Tensor> &tensors, cudaStream_t stream) {
  pinned_copier_t *copier;
  TRY(pinned_copier_create(nullptr, &copier));
  for (const Tensor &tensor : tensors)
    TRY(pinned_upload_file(copier, tensor.device, fd, tensor.offset, tensor.size, stream));
  TRY(pinned_copier_destroy(copier)); // It waits for the copies.
}
