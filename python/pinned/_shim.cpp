// What pinned.torch compiles against the user's PyTorch, and calls through ctypes.
#include <pinned/torch.hpp>

// Gives NULL, or why it failed.
extern "C" __attribute__((visibility("default"))) const char *install(size_t max_bytes, size_t keep_bytes,
                                                                      size_t initial_bytes, size_t backing) {
  static std::string failure;
  pinned_pool_config_t config = PINNED_INIT(pinned_pool_config_t);
  config.max_bytes = max_bytes;
  config.keep_bytes = keep_bytes;
  config.initial_bytes = initial_bytes;
  config.backing = static_cast<uint32_t>(backing);
  try {
    pinned::pytorch::install(config);
    return nullptr;
  } catch (const c10::Error &error) {
    failure = error.what_without_backtrace();
  } catch (const std::exception &error) {
    failure = error.what();
  }
  return failure.c_str();
}
