void send_and_wait(void *device, const void *input, size_t size, cudaStream_t stream) {
  void *staging;
  TRY(pinned_alloc(size, 0, &staging)); // It was cudaHostAlloc(&staging, size, 0).
  std::memcpy(staging, input, size);
  cudaMemcpyAsync(device, staging, size, cudaMemcpyHostToDevice, stream);
  TRY(pinned_free_sync(staging)); // It was cudaFreeHost(staging).
}

void send(void *device, const void *input, size_t size, cudaStream_t stream) {
  void *staging;
  TRY(pinned_alloc(size, 0, &staging));
  std::memcpy(staging, input, size);
  cudaMemcpyAsync(device, staging, size, cudaMemcpyHostToDevice, stream);
  TRY(pinned_free_after(staging, stream));
}
