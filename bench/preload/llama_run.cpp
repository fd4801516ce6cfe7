// Times llama.cpp through its public API: llama_run MODEL gpu|host, which says where the experts are.
#include "report.hpp"

#include <cmath>
#include <cstdlib>
#include <llama.h>
#include <random>
#include <string>

namespace {

constexpr int prompt_length = 512, decoded = 64;

void require(bool condition, const char *what) {
  if (condition) return;
  std::fprintf(stderr, "llama.cpp failed to %s\n", what);
  std::exit(1);
}

// Runs the tokens after those in the context, and returns the logits of the last.
std::vector<float> evaluate(llama_context *context, const llama_token *tokens, int count) {
  llama_batch_ext *batch = llama_batch_ext_init(context);
  llama_pos position = llama_memory_seq_pos_max(llama_get_memory(context), 0) + 1;
  for (int index = 0; index < count; index++, position++)
    require(llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, tokens[index]), &position),
            "add a token");
  llama_batch_ext_set_output_logits(batch, count - 1, true);
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0, "decode");
  llama_batch_ext_free(batch);
  const float *logits = llama_get_logits_ith(context, -1);
  require(std::isnormal(logits[0]), "give finite logits");
  return {logits, logits + llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)))};
}

} // namespace

int main(int count, char **arguments) {
  if (count != 3) return std::fputs("usage: llama_run MODEL gpu|host\n", stderr), 2;
  const bool experts_on_host = arguments[2] == std::string("host");
  llama_log_set(
      [](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  // This creates the CUDA context, which is no part of loading.
  size_t free = 0, total = 0;
  ggml_backend_dev_memory(ggml_backend_dev_get(0), &free, &total);

  const llama_model_tensor_buft_override on_host[] = {{"_exps", ggml_backend_cpu_buffer_type()}, {nullptr, nullptr}};
  llama_model_params loading = llama_model_default_params();
  loading.n_gpu_layers = -1;
  loading.load_mode = LLAMA_LOAD_MODE_MMAP;
  loading.use_extra_bufts = false;
  loading.tensor_buft_overrides = experts_on_host ? on_host : nullptr;
  llama_model *model = nullptr;
  const auto load = [&] { model = llama_model_load_from_file(arguments[1], loading); };
  experts_on_host ? load() : report_time("llama.cpp: loading the model by mmap", 1, 1, load);
  require(model, "load the model");

  llama_context_params running = llama_context_default_params();
  running.n_ctx = 2 * prompt_length;
  running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context *context = llama_init_from_model(model, running);
  require(context, "make a context");

  std::vector<llama_token> tokens(prompt_length);
  std::mt19937 random(1);
  for (llama_token &token : tokens) token = random() % llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::vector<float> logits;
  const auto prompt = [&] {
    llama_memory_clear(llama_get_memory(context), true);
    logits = evaluate(context, tokens.data(), prompt_length);
  };
  prompt();
  if (experts_on_host) {
    report_time("llama.cpp: a prompt of 512 tokens, with the experts on the host", 1, 1, prompt);
  } else {
    report_time("llama.cpp: decoding a token on the GPU", 5, decoded, [&] {
      for (int index = 0; index < decoded; index++) logits = evaluate(context, &tokens[index], 1);
    });
  }
  report_result("logits", logits.data(), logits.size() * sizeof(float));
  llama_free(context);
  llama_model_free(model);
}
