/* As run_layer.c, but on GPU 0, in bfloat16, with a stream and a workspace of its own. */

#include <bitkiln/bitkiln.h>
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void stop_if(int failed, const char* message) {
  if (!failed) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(bitkiln_status status) { stop_if(status != BITKILN_OK, bitkiln_last_error()); }
static void check_cuda(cudaError_t error) {
  stop_if(error != cudaSuccess, cudaGetErrorString(error));
}

int main(int argc, char** argv) {
  stop_if(argc != 2, "usage: run_layer_on_gpu CHECKPOINT");
  const bitkiln_device gpu = {BITKILN_CUDA, 0};
  bitkiln_checkpoint* checkpoint = NULL;
  bitkiln_weight* weight = NULL;
  bitkiln_linear* layer = NULL;
  check(bitkiln_checkpoint_open(argv[1], &checkpoint));
  const char* module = bitkiln_checkpoint_module_name(checkpoint, 0);
  check(bitkiln_checkpoint_weight(checkpoint, module, &weight));
  check(bitkiln_linear_create(weight, gpu, NULL, NULL, &layer));
  bitkiln_weight_free(weight);

  const int64_t k = bitkiln_linear_in_features(layer);
  const int64_t n = bitkiln_linear_out_features(layer);
  bitkiln_tensor x = {NULL, gpu, 1, BITKILN_BFLOAT16, &k, NULL};
  bitkiln_tensor y = {NULL, gpu, 1, BITKILN_BFLOAT16, &n, NULL};
  check_cuda(cudaMalloc(&x.data, k * sizeof(uint16_t)));
  check_cuda(cudaMalloc(&y.data, n * sizeof(uint16_t)));
  cudaStream_t stream = NULL;
  check_cuda(cudaStreamCreate(&stream));
  bitkiln_call call = {stream, NULL, 0, NULL};
  check(bitkiln_linear_workspace_bytes(layer, &x, &y, &call, &call.workspace_bytes));
  if (call.workspace_bytes > 0) check_cuda(cudaMalloc(&call.workspace, call.workspace_bytes));

  /* A bfloat16 is the upper half of a float. */
  uint16_t* host = malloc(k * sizeof(uint16_t));
  stop_if(host == NULL, "out of memory");
  for (int64_t i = 0; i < k; ++i) host[i] = 0x3F80;
  check_cuda(cudaMemcpyAsync(x.data, host, k * sizeof(uint16_t), cudaMemcpyHostToDevice, stream));
  check(bitkiln_linear_forward(layer, &x, &y, &call));
  check_cuda(cudaMemcpyAsync(host, y.data, sizeof(uint16_t), cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
  const uint32_t bits = (uint32_t)host[0] << 16;
  float first = 0;
  memcpy(&first, &bits, sizeof(first));
  printf("%s: y[0] = %.3g\n", module, first);

  free(host);
  check_cuda(cudaFree(call.workspace));
  check_cuda(cudaFree(y.data));
  check_cuda(cudaFree(x.data));
  check_cuda(cudaStreamDestroy(stream));
  bitkiln_linear_free(layer);
  bitkiln_checkpoint_free(checkpoint);
  return 0;
}
