// The few calls that the benchmark makes of ik_llama.cpp, in types that ctypes can pass.
// The library's own take large structures, whose fields differ from one commit to the next.

#include <map>
#include <string>

#include "llama.h"

extern "C" {

// As its `-rtr` does, this repacks the weights with their rows interleaved.
llama_model* load_model(const char* path) {
  llama_backend_init();
  llama_model_params params = llama_model_default_params();
  params.repack_tensors = true;
  params.use_mmap = false;
  return llama_model_load_from_file(path, params);
}

int vocab_size(llama_model* model) { return llama_n_vocab(model); }

llama_context* new_context(llama_model* model, int threads, int sequences, int tokens, const char* cache) {
  static const std::map<std::string, ggml_type> types{
      {"f16", GGML_TYPE_F16}, {"bf16", GGML_TYPE_BF16}, {"q8_0", GGML_TYPE_Q8_0}};
  llama_context_params params = llama_context_default_params();
  params.n_threads = params.n_threads_batch = threads;
  params.n_seq_max = sequences;
  params.n_ctx = params.n_batch = tokens;
  params.type_k = params.type_v = types.at(cache);
  return llama_init_from_model(model, params);
}

void free_context(llama_context* context) { llama_free(context); }

void clear_cache(llama_context* context) { llama_kv_cache_clear(context); }

// A row is a token, its position, its sequence and whether it wants logits. Returns null on failure.
float* decode(llama_context* context, const int (*rows)[4], int count) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = rows[i][0];
    batch.pos[i] = rows[i][1];
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = rows[i][2];
    batch.logits[i] = rows[i][3];
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  return status ? nullptr : llama_get_logits(context);
}

// The only type of its own that is raced. The other files are llama.cpp's.
int quantise_to_q8_k_r8(const char* source, const char* target) {
  llama_backend_init();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = LLAMA_FTYPE_MOSTLY_Q8_K_R8;
  return llama_model_quantize(source, target, &params);
}

}  // extern "C"
