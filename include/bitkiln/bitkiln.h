/* bitkiln: the linear layers of quantized language models, on CPUs and NVIDIA GPUs.
 *
 * A function that can fail returns a status, writes its results through its last arguments only on
 * success, and leaves a message for bitkiln_last_error(). Handles are immutable, so any number of
 * threads may use one at once. Each _free function accepts NULL. */
#ifndef BITKILN_BITKILN_H_
#define BITKILN_BITKILN_H_

#include <stdint.h>

#define BITKILN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef int32_t bitkiln_status;
enum {
  BITKILN_OK = 0,
  BITKILN_ERROR = 1,
  BITKILN_FORMAT_ERROR = 2, /* a checkpoint, configuration or saved weight cannot be read */
  BITKILN_OUT_OF_MEMORY = 3 /* host memory */
};

/* The message of the calling thread's latest failure. */
BITKILN_API const char* bitkiln_last_error(void);

BITKILN_API const char* bitkiln_version(void);

/* ---- Tensors, devices and threads ---- */

typedef int32_t bitkiln_dtype;
enum {
  BITKILN_BOOL = 0,
  BITKILN_UINT8 = 1,
  BITKILN_INT8 = 2,
  BITKILN_UINT16 = 3,
  BITKILN_INT16 = 4,
  BITKILN_UINT32 = 5,
  BITKILN_INT32 = 6,
  BITKILN_UINT64 = 7,
  BITKILN_INT64 = 8,
  BITKILN_FLOAT16 = 9,
  BITKILN_BFLOAT16 = 10,
  BITKILN_FLOAT32 = 11,
  BITKILN_FLOAT64 = 12,
  BITKILN_FLOAT8_E4M3FN = 13,
  BITKILN_FLOAT8_E5M2 = 14,
  BITKILN_FLOAT8_E4M3FNUZ = 15,
  BITKILN_FLOAT8_E5M2FNUZ = 16,
  BITKILN_FLOAT8_E8M0FNU = 17,
  BITKILN_FLOAT4_E2M1FN_X2 = 18
};

/* The values are DLPack's. */
enum { BITKILN_CPU = 1, BITKILN_CUDA = 2 };

typedef struct bitkiln_device {
  int32_t type;
  int32_t index;
} bitkiln_device;

/* A view of the caller's memory, with at most 16 dimensions. No function keeps it. */
typedef struct bitkiln_tensor {
  void* data;
  bitkiln_device device;
  int32_t ndim;
  bitkiln_dtype dtype;
  const int64_t* shape;
  const int64_t* strides; /* in elements; NULL for contiguous rows */
} bitkiln_tensor;

/* The caller's thread pool. Where a function is given NULL, it uses a pool of the library's own. */
typedef struct bitkiln_threads {
  int32_t count;
  /* Runs task(context, i) once for each i below `tasks`, and returns when all have ended. */
  void (*parallel_for)(void* pool, int64_t tasks, void (*task)(const void* context, int64_t i),
                       const void* context);
  void* pool;
} bitkiln_threads;

/* The number of GPUs that can be used: 0 without a driver. */
BITKILN_API int32_t bitkiln_cuda_device_count(void);

/* ---- Weights: a quantized matrix and its bias in host memory, whatever its format ---- */

typedef struct bitkiln_weight bitkiln_weight;

/* Reads the `count` host tensors that a checkpoint stores for one module. `names` lack the module's
 * prefix ("qweight"). `config` is the JSON of the quantization_config, whose per-module rules are
 * matched against `module`. */
BITKILN_API bitkiln_status bitkiln_weight_from_tensors(const char* const* names,
                                                       const bitkiln_tensor* tensors, int64_t count,
                                                       const char* config, const char* module,
                                                       bitkiln_weight** weight);

/* Rounds a host matrix [out_features, in_features] to the nearest codes. `bias` may be NULL. A
 * group size of -1 means the whole row. */
BITKILN_API bitkiln_status bitkiln_weight_from_float(const bitkiln_tensor* matrix,
                                                     const bitkiln_tensor* bias, int32_t bits,
                                                     int64_t group_size, int32_t symmetric,
                                                     const bitkiln_threads* threads,
                                                     bitkiln_weight** weight);

BITKILN_API int64_t bitkiln_weight_in_features(const bitkiln_weight* weight);
BITKILN_API int64_t bitkiln_weight_out_features(const bitkiln_weight* weight);

/* Fills `dense`, a contiguous host tensor [out_features, in_features] of float16, bfloat16 or
 * float32, with the exact weight, transforms included. */
BITKILN_API bitkiln_status bitkiln_weight_dequantize(const bitkiln_weight* weight,
                                                     const bitkiln_tensor* dense,
                                                     const bitkiln_threads* threads);

/* Outputs (dim 0) or inputs (dim 1) from `start` up to `stop`. A cut of the inputs leaves the bias
 * with the part that starts at 0. */
BITKILN_API bitkiln_status bitkiln_weight_shard(const bitkiln_weight* weight, int32_t dim,
                                                int64_t start, int64_t stop,
                                                const bitkiln_threads* threads,
                                                bitkiln_weight** part);

/* One weight with the outputs of each part in turn. */
BITKILN_API bitkiln_status bitkiln_weight_concat(const bitkiln_weight* const* parts, int64_t count,
                                                 bitkiln_weight** whole);

/* Hands `write` the weight's saved form, which every later release can load. */
BITKILN_API bitkiln_status bitkiln_weight_save(const bitkiln_weight* weight,
                                               void (*write)(void* context, const void* bytes,
                                                             int64_t size),
                                               void* context);
BITKILN_API bitkiln_status bitkiln_weight_load(const void* bytes, int64_t size,
                                               bitkiln_weight** weight);

BITKILN_API void bitkiln_weight_free(bitkiln_weight* weight);

/* ---- Checkpoints ---- */

typedef struct bitkiln_checkpoint bitkiln_checkpoint;

/* Opens a model's directory, or one safetensors file, reading only the headers. */
BITKILN_API bitkiln_status bitkiln_checkpoint_open(const char* path,
                                                   bitkiln_checkpoint** checkpoint);

/* The quantized modules. A name lives as long as the checkpoint; past the last one it is NULL. */
BITKILN_API int64_t bitkiln_checkpoint_module_count(const bitkiln_checkpoint* checkpoint);
BITKILN_API const char* bitkiln_checkpoint_module_name(const bitkiln_checkpoint* checkpoint,
                                                       int64_t index);

BITKILN_API bitkiln_status bitkiln_checkpoint_weight(const bitkiln_checkpoint* checkpoint,
                                                     const char* module, bitkiln_weight** weight);

/* What bitkiln_weight_shard makes of that weight, without reading the other shards' codes. */
BITKILN_API bitkiln_status bitkiln_checkpoint_shard(const bitkiln_checkpoint* checkpoint,
                                                    const char* module, int32_t dim, int64_t start,
                                                    int64_t stop, const bitkiln_threads* threads,
                                                    bitkiln_weight** part);

BITKILN_API void bitkiln_checkpoint_free(bitkiln_checkpoint* checkpoint);

/* ---- Packing for quantizers ---- */

/* Rounds `weight` [N, K] to the grid of `scales` and `zeros` [G, N], where input k is in group
 * g_idx[k], and fills int32 `qweight` [ceil(K·bits/32), N] and `qzeros` [G, ceil(N·bits/32)] as the
 * format gptq_v2 or, if `planar`, gptq_p has them. All tensors are contiguous, in host memory. */
BITKILN_API bitkiln_status bitkiln_pack_gptq(
    const bitkiln_tensor* weight, const bitkiln_tensor* scales, const bitkiln_tensor* zeros,
    const bitkiln_tensor* g_idx, int32_t bits, int32_t planar, const bitkiln_threads* threads,
    const bitkiln_tensor* qweight, const bitkiln_tensor* qzeros);

/* ---- Layers: a weight packed for one device ---- */

typedef struct bitkiln_linear bitkiln_linear;

enum { BITKILN_ACTIVATIONS_EXACT = 0, BITKILN_ACTIVATIONS_INT8 = 1, BITKILN_ACTIVATIONS_FP8 = 2 };

/* All zeros, like a NULL pointer to it, gives the defaults. */
typedef struct bitkiln_options {
  int32_t activations;
  int32_t batch_invariant; /* a row's result does not depend on the other rows or their number */
  int32_t reserved[6];     /* zeros */
} bitkiln_options;

/* What a multiplication may use. All zeros, like a NULL pointer to it, gives the defaults. */
typedef struct bitkiln_call {
  void* stream;    /* GPU: a CUstream or cudaStream_t */
  void* workspace; /* on the layer's device, for this call alone; on a CPU it may be NULL */
  int64_t workspace_bytes;
  const bitkiln_threads* threads; /* CPU */
} bitkiln_call;

/* The layer keeps nothing of `weight`. */
BITKILN_API bitkiln_status bitkiln_linear_create(const bitkiln_weight* weight,
                                                 bitkiln_device device,
                                                 const bitkiln_options* options,
                                                 const bitkiln_threads* threads,
                                                 bitkiln_linear** linear);

BITKILN_API int64_t bitkiln_linear_in_features(const bitkiln_linear* linear);
BITKILN_API int64_t bitkiln_linear_out_features(const bitkiln_linear* linear);
BITKILN_API int64_t bitkiln_linear_nbytes(const bitkiln_linear* linear);

/* The workspace that bitkiln_linear_forward needs for the same arguments. */
BITKILN_API bitkiln_status bitkiln_linear_workspace_bytes(const bitkiln_linear* linear,
                                                          const bitkiln_tensor* x,
                                                          const bitkiln_tensor* y,
                                                          const bitkiln_call* call, int64_t* bytes);

/* y = x · weightᵀ + bias. x is [..., in_features], with contiguous and evenly spaced rows, and y is
 * contiguous [..., out_features]. Both are float16, bfloat16 or, on a CPU, float32. On a GPU this
 * only queues work on the stream. */
BITKILN_API bitkiln_status bitkiln_linear_forward(const bitkiln_linear* linear,
                                                  const bitkiln_tensor* x, const bitkiln_tensor* y,
                                                  const bitkiln_call* call);

/* Compiles now whatever any number of rows will need; otherwise it is done on first use. */
BITKILN_API bitkiln_status bitkiln_linear_prepare(const bitkiln_linear* linear,
                                                  bitkiln_dtype dtype);

/* Which kernel runs for this many rows. The text lives until the thread next asks for one. */
BITKILN_API bitkiln_status bitkiln_linear_explain(const bitkiln_linear* linear, int64_t rows,
                                                  bitkiln_dtype dtype, const char** explanation);

/* Unpacks the layer's weight. */
BITKILN_API bitkiln_status bitkiln_linear_weight(const bitkiln_linear* linear,
                                                 const bitkiln_threads* threads,
                                                 bitkiln_weight** weight);

BITKILN_API void bitkiln_linear_free(bitkiln_linear* linear);

/* ---- Experts: a stack of weights of one shape and format, of which each token uses a few ---- */

typedef struct bitkiln_experts bitkiln_experts;

/* The stack keeps nothing of `weights`. */
BITKILN_API bitkiln_status bitkiln_experts_create(const bitkiln_weight* const* weights,
                                                  int64_t count, bitkiln_device device,
                                                  const bitkiln_options* options,
                                                  const bitkiln_threads* threads,
                                                  bitkiln_experts** experts);

BITKILN_API int64_t bitkiln_experts_nbytes(const bitkiln_experts* experts);

/* The workspace that bitkiln_experts_forward needs for the same arguments, whatever the ids are. */
BITKILN_API bitkiln_status bitkiln_experts_workspace_bytes(
    const bitkiln_experts* experts, const bitkiln_tensor* x, const bitkiln_tensor* ids,
    const bitkiln_tensor* y, const bitkiln_call* call, int64_t* bytes);

/* As bitkiln_linear_forward, but y[m, j] comes from expert ids[m, j]. x is [M, in_features] or
 * [M, top_k, in_features], ids is contiguous int32 or int64 [M, top_k] on the same device, and y is
 * [M, top_k, out_features]. An id of -1 gives zeros. Any other that is no expert's is an error on a
 * CPU, and gives NaN on a GPU. */
BITKILN_API bitkiln_status bitkiln_experts_forward(const bitkiln_experts* experts,
                                                   const bitkiln_tensor* x,
                                                   const bitkiln_tensor* ids,
                                                   const bitkiln_tensor* y,
                                                   const bitkiln_call* call);

BITKILN_API bitkiln_status bitkiln_experts_prepare(const bitkiln_experts* experts,
                                                   bitkiln_dtype dtype);

BITKILN_API void bitkiln_experts_free(bitkiln_experts* experts);

/* ---- Layers and experts in the caller's own memory ---- */

/* How a weight is packed for one kind of device, and the kernels that read it. Equal layers have
 * the same type, in every process. A process knows a type once it has asked for it. */
typedef int64_t bitkiln_layer_type;

typedef struct bitkiln_layer_info {
  int64_t in_features;
  int64_t out_features;
  int64_t bytes;         /* of a packed weight */
  int64_t expert_stride; /* the bytes from one weight of a stack to the next */
  int64_t alignment;     /* that a packed weight needs on its device */
  int32_t device_type;
} bitkiln_layer_info;

/* `gate_and_up` says that the outputs are an MLP's gates, then its ups. It changes no result, but
 * lets the decoder apply the activation inside the multiplication. */
BITKILN_API bitkiln_status bitkiln_layer_type_of(const bitkiln_weight* weight, int32_t device_type,
                                                 const bitkiln_options* options,
                                                 int32_t gate_and_up, bitkiln_layer_type* type);

BITKILN_API bitkiln_status bitkiln_layer_type_info(bitkiln_layer_type type,
                                                   bitkiln_layer_info* info);

/* Fills `packed`, host memory of the type's size, leaving out the bias. The bytes hold no pointers,
 * so they may be copied anywhere. Do not store them: their layout changes between releases. */
BITKILN_API bitkiln_status bitkiln_layer_type_pack(bitkiln_layer_type type,
                                                   const bitkiln_weight* weight,
                                                   const bitkiln_threads* threads, void* packed,
                                                   int64_t bytes);
BITKILN_API bitkiln_status bitkiln_layer_type_unpack(bitkiln_layer_type type, const void* packed,
                                                     int64_t bytes, const bitkiln_threads* threads,
                                                     bitkiln_weight** weight);

/* As bitkiln_linear_prepare or, for a stack, bitkiln_experts_prepare. */
BITKILN_API bitkiln_status bitkiln_layer_type_prepare(bitkiln_layer_type type, bitkiln_dtype dtype,
                                                      int32_t device_index, int32_t is_stack);
BITKILN_API bitkiln_status bitkiln_layer_type_explain(bitkiln_layer_type type, int64_t rows,
                                                      bitkiln_dtype dtype, int32_t device_index,
                                                      const char** explanation);

typedef struct bitkiln_packed {
  bitkiln_layer_type type;
  const bitkiln_tensor* weights; /* contiguous uint8 [bytes], or [experts, expert_stride] */
  const bitkiln_tensor* bias;    /* out_features contiguous floats for each weight, or NULL */
  /* No work in flight writes `weights`, so a GPU may read them before its previous kernel ends. */
  int32_t settled;
} bitkiln_packed;

/* As the functions of bitkiln_experts or, if `ids` is NULL, of bitkiln_linear. */
BITKILN_API bitkiln_status bitkiln_packed_workspace_bytes(const bitkiln_packed* packed,
                                                          const bitkiln_tensor* x,
                                                          const bitkiln_tensor* ids,
                                                          const bitkiln_tensor* y,
                                                          const bitkiln_call* call, int64_t* bytes);
BITKILN_API bitkiln_status bitkiln_packed_forward(const bitkiln_packed* packed,
                                                  const bitkiln_tensor* x,
                                                  const bitkiln_tensor* ids,
                                                  const bitkiln_tensor* y,
                                                  const bitkiln_call* call);

/* ---- Building the caller's own C++ and CUDA code ---- */

/* Compiles and links a shared library, or finds it in the cache. Each list ends with NULL, and may
 * be NULL. The file lasts as long as the process; the text of `path`, until the thread next asks
 * for a text. */
BITKILN_API bitkiln_status bitkiln_build(const char* name, const char* const* sources,
                                         const char* const* cflags, const char* const* cuda_cflags,
                                         const char* const* include_paths,
                                         const char* const* ldflags, const char** path);

/* ---- Transforms of the last dimension ----
 *
 * All tensors are contiguous and on one device, and float16, bfloat16 or float32 unless said
 * otherwise. y has the shape of x, and may be x. On a GPU a call only queues work on the stream, so
 * `pairs` that are not permutations give NaN, not an error. */

/* The unnormalised Hadamard transform, times `scale`, or its transpose. A row is padded with zeros
 * to `multiple` (1, 12, 20, 28 or 40) times a power of two, and cut back afterwards. */
BITKILN_API bitkiln_status bitkiln_hadamard(const bitkiln_tensor* x, float scale, int32_t multiple,
                                            int32_t transposed, const bitkiln_tensor* y,
                                            const bitkiln_call* call);

/* The orthonormal transform that a checkpoint with `rotation` applies, or its inverse. */
BITKILN_API bitkiln_status bitkiln_hadamard_rotation(const bitkiln_tensor* x, int32_t transposed,
                                                     const bitkiln_tensor* y,
                                                     const bitkiln_call* call);

/* Multiplies x [..., K] by `channel_scales` ([K], [1, K] or NULL). Then, in each round r, entries
 * pairs[r, 2p] and pairs[r, 2p + 1] of pair p's group turn by theta[r, p]. `pairs` is int16
 * [rounds, K], and `theta` is [rounds, K / 2]. */
BITKILN_API bitkiln_status bitkiln_rotate(const bitkiln_tensor* x, const bitkiln_tensor* pairs,
                                          const bitkiln_tensor* theta,
                                          const bitkiln_tensor* channel_scales, int64_t group_size,
                                          const bitkiln_tensor* y, const bitkiln_call* call);

/* The workspace, aligned as a float, that bitkiln_rotate_backward needs. It is 0 on a CPU. */
BITKILN_API bitkiln_status bitkiln_rotate_backward_workspace_bytes(
    const bitkiln_tensor* x, const bitkiln_tensor* pairs, const bitkiln_tensor* theta,
    const bitkiln_tensor* channel_scales, int64_t group_size, int64_t* bytes);

/* From grad_y, writes the other gradients. The last is ignored if `channel_scales` is NULL. */
BITKILN_API bitkiln_status bitkiln_rotate_backward(
    const bitkiln_tensor* x, const bitkiln_tensor* pairs, const bitkiln_tensor* theta,
    const bitkiln_tensor* channel_scales, int64_t group_size, const bitkiln_tensor* grad_y,
    const bitkiln_tensor* grad_x, const bitkiln_tensor* grad_theta,
    const bitkiln_tensor* grad_channel_scales, const bitkiln_call* call);

#ifdef __cplusplus
}
#endif

#endif /* BITKILN_BITKILN_H_ */
