// Writes a mixture-of-experts model with random Q8_0 weights: llama_model FILE LAYERS. A layer takes 425 MiB.
#include <ggml.h>
#include <gguf.h>

#include <cstring>
#include <fstream>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int64_t width = 2048, expert_width = 1024, experts = 64, vocabulary = 32000;

struct Q8Block {
  ggml_fp16_t scale;
  int8_t values[32];
};

void describe(gguf_context *file, uint32_t layers) {
  gguf_set_val_str(file, "general.architecture", "llama");
  gguf_set_val_str(file, "tokenizer.ggml.model", "none");
  gguf_set_val_f32(file, "llama.attention.layer_norm_rms_epsilon", 1e-5f);
  const std::pair<std::string, uint32_t> numbers[] = {
      {"block_count", layers},    {"embedding_length", width}, {"feed_forward_length", expert_width},
      {"expert_count", experts},  {"expert_used_count", 8},    {"attention.head_count", 16},
      {"vocab_size", vocabulary}, {"context_length", 4096},
  };
  for (const auto &[key, value] : numbers) gguf_set_val_u32(file, ("llama." + key).c_str(), value);
}

void add_tensors(gguf_context *file, ggml_context *tensors, int layers) {
  const auto add = [&](const std::string &name, ggml_type type, std::vector<int64_t> shape) {
    gguf_add_tensor(
        file, ggml_set_name(ggml_new_tensor(tensors, type, shape.size(), shape.data()), (name + ".weight").c_str()));
  };
  for (const char *name : {"token_embd", "output"}) add(name, GGML_TYPE_Q8_0, {width, vocabulary});
  add("output_norm", GGML_TYPE_F32, {width});
  for (int layer = 0; layer < layers; layer++) {
    const std::string prefix = "blk." + std::to_string(layer) + ".";
    for (const char *name : {"attn_norm", "ffn_norm"}) add(prefix + name, GGML_TYPE_F32, {width});
    for (const char *name : {"attn_q", "attn_k", "attn_v", "attn_output"})
      add(prefix + name, GGML_TYPE_Q8_0, {width, width});
    add(prefix + "ffn_gate_inp", GGML_TYPE_F32, {width, experts});
    for (const char *name : {"ffn_gate_exps", "ffn_up_exps"})
      add(prefix + name, GGML_TYPE_Q8_0, {width, expert_width, experts});
    add(prefix + "ffn_down_exps", GGML_TYPE_Q8_0, {expert_width, width, experts});
  }
}

} // namespace

int main(int count, char **arguments) {
  if (count != 3) return std::fputs("usage: llama_model FILE LAYERS\n", stderr), 2;
  const int layers = std::stoi(arguments[2]);
  gguf_context *file = gguf_init_empty();
  ggml_context *tensors = ggml_init({ggml_tensor_overhead() * (10 * layers + 3), nullptr, true});
  describe(file, layers);
  add_tensors(file, tensors, layers);
  if (!gguf_write_to_file(file, arguments[1], true)) return 1;

  // Each tensor is a window on these blocks, at a place of its own.
  std::mt19937_64 random(1);
  const size_t longest = width * expert_width * experts / 32;
  std::vector<Q8Block> blocks(2 * longest);
  for (Q8Block &block : blocks) {
    const uint64_t values[] = {random(), random(), random(), random()};
    block.scale = ggml_fp32_to_fp16(1.0f / 4096);
    std::memcpy(block.values, values, sizeof values);
    for (int8_t &value : block.values) value |= 1; // Odd values have a mean of 0.
  }
  std::ofstream output(arguments[1], std::ios::binary | std::ios::app);
  for (ggml_tensor *tensor = ggml_get_first_tensor(tensors); tensor; tensor = ggml_get_next_tensor(tensors, tensor)) {
    const bool is_embedding = tensor->name == std::string("token_embd.weight");
    std::vector<float> floats(tensor->type == GGML_TYPE_F32 ? ggml_nelements(tensor) : 0, 1);
    if (ggml_n_dims(tensor) > 1)
      for (float &value : floats) value = std::normal_distribution<float>(0, 0.02f)(random);
    // Large embeddings keep the tokens apart through all layers, so that a prompt uses nearly every expert, as in a
    // real model.
    std::vector<Q8Block> embeddings(blocks.begin(), blocks.begin() + (is_embedding ? ggml_nelements(tensor) / 32 : 0));
    for (Q8Block &block : embeddings) block.scale = ggml_fp32_to_fp16(1);
    const void *data = is_embedding     ? embeddings.data()
                       : floats.empty() ? static_cast<void *>(&blocks[random() % longest])
                                        : floats.data();
    output.write(static_cast<const char *>(data), ggml_nbytes(tensor));
  }
  output.close();
  if (!output) return std::perror(arguments[1]), 1;
}
