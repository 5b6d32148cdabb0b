// Through the C API: teaches a small network whether three bits have an odd sum, and prints its answers.
#include <sluice/c.h>
#include <stdio.h>
#include <stdlib.h>

enum { kRows = 8, kBits = 3, kSteps = 300 };

static const char kJob[] =
    "{\"model\": {\"mlp\": {\"widths\": [3, 32, 2]}}, \"optimizer\": {\"adamw\": {\"lr\": 0.02}}}";

static void Check(sluice_error* error) {
  if (error == NULL) return;
  fprintf(stderr, "error: %s\n", sluice_error_message(error));
  sluice_error_free(error);
  exit(1);
}

int main(void) {
  float bits[kRows][kBits];
  int64_t odd[kRows] = {0};
  for (int row = 0; row < kRows; ++row) {
    for (int bit = 0; bit < kBits; ++bit) {
      bits[row][bit] = (float)(row >> bit & 1);
      odd[row] ^= row >> bit & 1;
    }
  }
  int64_t shape[] = {kRows, kBits};
  const DLTensor input = {
      .data = bits, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
  const DLTensor target = {
      .data = odd, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLInt, 64, 1}, .shape = shape};
  const sluice_tensor columns[] = {{"input", &input}, {"target", &target}};
  const sluice_tensors batch = {2, columns};

  sluice_model* model = NULL;
  sluice_tensors* outputs = NULL;
  Check(sluice_open(kJob, &batch, SLUICE_ALL_RANKS, &model));
  for (int step = 0; step < kSteps; ++step) {
    Check(sluice_step(model, &batch, 0, &outputs));
    sluice_tensors_free(outputs);
  }

  int rank = 0;
  int ranks = 0;
  Check(sluice_rank(&rank, &ranks));
  Check(sluice_predict(model, &(sluice_tensors){1, columns}, 0, &outputs));
  const float (*logits)[2] = outputs->items[0].value->data;
  for (int row = 0; rank == 0 && row < kRows; ++row)
    printf("%d%s", logits[row][1] > logits[row][0], row + 1 < kRows ? "" : "\n");
  sluice_tensors_free(outputs);
  sluice_close(model);
  return 0;
}
