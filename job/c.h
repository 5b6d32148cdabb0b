// Sluice's C API, for any language. docs/python.md describes it. Later releases only add to it.
//
// A function that can fail returns null or an error, which the caller frees. Arguments are borrowed for the
// call alone. Any thread may call, and the calls on one handle take turns.
#pragma once

// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#include <stddef.h>
#include <stdint.h>

#include <dlpack/dlpack.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct sluice_error sluice_error;
// UTF-8, which lasts as long as the error.
const char* sluice_error_message(const sluice_error* error);
// Not 0 if the caller's job, files or tensors are at fault.
int sluice_error_is_invalid(const sluice_error* error);
void sluice_error_free(sluice_error* error);

// Dense and row-major.
typedef struct sluice_tensor {
  const char* name;
  const DLTensor* value;
} sluice_tensor;

typedef struct sluice_tensors {
  size_t count;
  const sluice_tensor* items;
} sluice_tensors;
// For those that a function gave. They are in the host's memory, in the order of their names.
void sluice_tensors_free(sluice_tensors* tensors);

// Under a launcher, SLUICE_ALL_RANKS joins the other ranks, which must then make the same calls.
enum { SLUICE_ALL_RANKS = 0, SLUICE_THIS_PROCESS = 1 };
sluice_error* sluice_rank(int* rank, int* ranks);
// Overwrites each tensor with rank 0's.
sluice_error* sluice_broadcast(const sluice_tensors* tensors);

typedef struct sluice_model sluice_model;
// `job` is JSON or YAML, with a job file's keys but for those of the data and the run. Only the types and
// shapes of `example` count. A job without an `optimizer` only predicts, and an ONNX one needs no example.
sluice_error* sluice_open(const char* job, const sluice_tensors* example, int ranks, sluice_model** model);
void sluice_close(sluice_model* model);

// `batch` is 0 if the inputs are the whole batch, and its size if they are only this rank's rows.
sluice_error* sluice_step(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                          sluice_tensors** outputs);
sluice_error* sluice_evaluate(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                              sluice_tensors** outputs);
sluice_error* sluice_predict(sluice_model* model, const sluice_tensors* inputs, int64_t batch,
                             sluice_tensors** outputs);
// This rank's rows of a batch, as the i64 tensor "rows".
sluice_error* sluice_rows(sluice_model* model, int64_t batch, sluice_tensors** rows);

// Whole, under PyTorch's names. With `average`, those of `optimizer.ema`.
sluice_error* sluice_weights(sluice_model* model, int average, sluice_tensors** weights);
sluice_error* sluice_set_weights(sluice_model* model, const sluice_tensors* weights);
// Returns when the checkpoint is whole, and keeps the last two. The folder may have no other run's.
sluice_error* sluice_save(sluice_model* model, const char* folder);
// From the newest checkpoint. `step` becomes the steps behind it, or -1 if the folder has none.
sluice_error* sluice_restore(sluice_model* model, const char* folder, int64_t* step);
// For an ONNX model: its graph for inference, with the present weights.
sluice_error* sluice_save_onnx(sluice_model* model, const char* path);

typedef struct sluice_generator sluice_generator;
// `model` is a Hugging Face folder or a job file. `settings` are those of --set, as "device=cpu".
sluice_error* sluice_generator_open(const char* model, const char* const* settings, size_t count, int ranks,
                                    sluice_generator** generator);
void sluice_generator_close(sluice_generator* generator);

// Gets the next piece of UTF-8 that follows a prompt. Any result but 0 ends the call.
typedef int (*sluice_text_callback)(void* context, size_t prompt, const char* text, size_t bytes);
// `request` is JSON, with "prompts" or "chats", and any of the settings of sampling.
sluice_error* sluice_generate(sluice_generator* generator, const char* request, sluice_text_callback callback,
                              void* context);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)
