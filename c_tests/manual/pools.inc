pinned_pool_t *create_input_pool() {
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.spare_bytes = 256 << 20;
  config.initial_bytes = config.spare_bytes; // The first requests find it ready.
  pinned_pool_t *pool;
  TRY(pinned_pool_create(&config, &pool));
  return pool;
}

std::future<pinned_status_t> pin_in_background(pinned_pool_t *pool, size_t bytes) {
  return std::async(std::launch::async, pinned_pool_reserve, pool, bytes);
}

void upload(pinned_pool_t *pool, char *device, const char *source, size_t size, cudaStream_t stream) {
  const size_t chunk = 4 << 20;
  pinned_acquire_options_t options = PINNED_INIT(pinned_acquire_options_t);
  options.timeout_us = 10000000;
  for (size_t done = 0; done < size; done += chunk) {
    const size_t bytes = std::min(chunk, size - done);
    void *block;
    TRY(pinned_pool_acquire_with(pool, bytes, &options, &block));
    std::memcpy(block, source + done, bytes);
    cudaMemcpyAsync(device + done, block, bytes, cudaMemcpyHostToDevice, stream);
    TRY(pinned_pool_release_after(pool, block, stream));
  }
}

class InputRing {
public:
  InputRing(pinned_pool_t *pool, void *device, size_t size, cudaStream_t stream) : size_(size), stream_(stream) {
    for (Slot &slot : slots_) {
      cudaGraph_t graph;
      TRY(pinned_pool_acquire(pool, size, &slot.buffer));
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
      cudaMemcpyAsync(device, slot.buffer, size, cudaMemcpyHostToDevice, stream);
      TRY(pinned_record_use(slot.buffer, stream));
      // The step's kernels go here.
      cudaStreamEndCapture(stream, &graph);
      cudaGraphInstantiate(&slot.executable, graph, 0);
      cudaGraphDestroy(graph);
      cudaEventCreate(&slot.replayed);
    }
  }

  void replay(const void *input) {
    Slot &slot = slots_[steps_++ % 3];
    cudaEventSynchronize(slot.replayed);
    std::memcpy(slot.buffer, input, size_);
    cudaGraphLaunch(slot.executable, stream_);
    cudaEventRecord(slot.replayed, stream_);
  }

  ~InputRing() {
    for (Slot &slot : slots_) {
      TRY(pinned_free(slot.buffer)); // It comes back when its last replay has ended.
      cudaGraphExecDestroy(slot.executable);
      cudaEventDestroy(slot.replayed);
    }
  }

private:
  struct Slot {
    void *buffer;
    cudaGraphExec_t executable;
    cudaEvent_t replayed;
  } slots_[3];
  size_t size_, steps_ = 0;
  cudaStream_t stream_;
};
