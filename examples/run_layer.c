/* Opens a checkpoint, and prints what its first quantized layer makes of a row of ones. */

#include <bitkiln/bitkiln.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bitkiln_status status) {
  if (status == BITKILN_OK) return;
  fprintf(stderr, "%s\n", bitkiln_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CHECKPOINT\n", argv[0]);
    return 2;
  }
  const bitkiln_device cpu = {BITKILN_CPU, 0};
  bitkiln_checkpoint* checkpoint = NULL;
  bitkiln_weight* weight = NULL;
  bitkiln_linear* layer = NULL;
  check(bitkiln_checkpoint_open(argv[1], &checkpoint));
  const char* module = bitkiln_checkpoint_module_name(checkpoint, 0);
  check(bitkiln_checkpoint_weight(checkpoint, module, &weight));
  check(bitkiln_linear_create(weight, cpu, NULL, NULL, &layer));
  bitkiln_weight_free(weight);

  const int64_t k = bitkiln_linear_in_features(layer);
  const int64_t n = bitkiln_linear_out_features(layer);
  float* values = malloc((k + n) * sizeof(float));
  if (values == NULL) return 1;
  for (int64_t i = 0; i < k; ++i) values[i] = 1;
  const bitkiln_tensor x = {values, cpu, 1, BITKILN_FLOAT32, &k, NULL};
  const bitkiln_tensor y = {values + k, cpu, 1, BITKILN_FLOAT32, &n, NULL};
  check(bitkiln_linear_forward(layer, &x, &y, NULL));
  printf("%s: y[0] = %.3g\n", module, values[k]);

  free(values);
  bitkiln_linear_free(layer);
  bitkiln_checkpoint_free(checkpoint);
  return 0;
}
