// The device's kernels are the CPU's, with half precision added where a GPU has it and the tests need it.
#include "in_fp32.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/core/kernel_utils.h"
#include "paddle/phi/kernels/abs_kernel.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/adamw_kernel.h"
#include "paddle/phi/kernels/add_n_kernel.h"
#include "paddle/phi/kernels/amp_kernel.h"
#include "paddle/phi/kernels/c_embedding_grad_kernel.h"
#include "paddle/phi/kernels/c_embedding_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/dropout_grad_kernel.h"
#include "paddle/phi/kernels/dropout_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/expand_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gaussian_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/linear_v2_kernel.h"
#include "paddle/phi/kernels/masked_fill_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/mean_all_grad_kernel.h"
#include "paddle/phi/kernels/mean_all_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/reduce_sum_grad_kernel.h"
#include "paddle/phi/kernels/reduce_sum_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/swiglu_grad_kernel.h"
#include "paddle/phi/kernels/swiglu_kernel.h"
#include "paddle/phi/kernels/tile_grad_kernel.h"
#include "paddle/phi/kernels/tile_kernel.h"
#include "paddle/phi/kernels/transpose_grad_kernel.h"
#include "paddle/phi/kernels/transpose_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/uniform_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"

// Its header needs Eigen, which the wheel lacks.
namespace phi {
template <class T, class Context>
void LinearV2GradKernel(const Context&, const DenseTensor&, const DenseTensor&, const DenseTensor&, const DenseTensor&,
                        bool, DenseTensor*, DenseTensor*, DenseTensor*);
}

namespace {
using namespace simulated;

const std::vector<DataType> kHalfTypes = {DataType::BFLOAT16, DataType::FLOAT16};
const std::vector<DataType> kFloatTypes = {DataType::BFLOAT16, DataType::FLOAT16, DataType::FLOAT32};
constexpr int kAdamwId = -1;

Backend backend;

KernelKey key(Backend where, DataType type) { return {where, DataLayout::ALL_LAYOUT, type}; }
KernelKeyMap& variants(const char* name) { return KernelFactory::Instance().kernels().at(name); }

// Makes `kernel` take and give device tensors, and those of `type` where it had fp32.
Kernel& retarget(Kernel& kernel, DataType type = DataType::FLOAT32) {
  auto change = [=](auto& tensors) {
    for (auto& tensor : tensors) {
      if (tensor.backend == Backend::CPU) tensor.backend = backend;
      if (tensor.dtype == DataType::FLOAT32) tensor.dtype = type;
    }
  };
  change(kernel.mutable_args_def()->input_defs());
  change(kernel.mutable_args_def()->output_defs());
  return kernel;
}

// A CPU kernel is handed the device's context, and allocates through it. This is undefined behaviour that works
// on Paddle 3.3.1.
void borrow_cpu_kernels() {
  for (auto& [name, kernels] : KernelFactory::Instance().kernels()) {
    for (auto [theirs, kernel] : KernelKeyMap(kernels)) {
      KernelKey ours(backend, theirs.layout(), theirs.dtype());
      KernelKey any_plugin(Backend::CUSTOM, theirs.layout(), theirs.dtype());
      if (theirs.backend() == Backend::CPU && !kernels.count(ours) && !kernels.count(any_plugin)) {
        kernels[ours] = retarget(kernel);
      }
    }
  }
}

template <int Id, class Signature, auto run = InFp32<Id, Signature>::run>
void add_in_fp32(const char* name, const std::vector<DataType>& types = kHalfTypes) {
  Kernel cpu = variants(name).at(key(Backend::CPU, DataType::FLOAT32));
  InFp32<Id, Signature>::cpu_kernel = cpu.GetVariadicKernelFn<Signature*>();
  for (DataType type : types) {
    Kernel kernel(KernelImpl<decltype(run), run>::Compute, (void*)run);
    *kernel.mutable_args_def() = cpu.args_def();
    variants(name)[key(backend, type)] = retarget(kernel, type);
  }
}

#define IN_FP32(name, Name, ...) add_in_fp32<__COUNTER__, decltype(Name##Kernel<float, CPUContext>)>(#name, ##__VA_ARGS__)
#define WITH_GRAD(name, Name) IN_FP32(name, Name), IN_FP32(name##_grad, Name##Grad)

// The CPU's kernel ignores master weights. This one updates the master, and rounds it into the weight.
using Adamw = decltype(AdamwDenseKernel<float, CPUContext>);
using In = const DenseTensor&;
using Out = DenseTensor*;

void adamw(const CustomContext& device, In weight, In grad, In rate, In moment1, In moment2, const Optional& moment2_max,
           In power1, In power2, const Optional& master, const Optional& skip, const Scalar& beta1, const Scalar& beta2,
           const Scalar& epsilon, float rate_ratio, float decay, bool decays, bool lazy, int64_t threaded_rows,
           bool multi_precision, bool global_powers, bool amsgrad, Out weight_out, Out moment1_out, Out moment2_out,
           Out moment2_max_out, Out power1_out, Out power2_out, Out master_out) {
  bool has_master = multi_precision && master;
  InFp32<kAdamwId, Adamw>::run(device, has_master ? *master : weight, grad, rate, moment1, moment2, moment2_max, power1,
                               power2, Optional(), skip, beta1, beta2, epsilon, rate_ratio, decay, decays, lazy,
                               threaded_rows, false, global_powers, amsgrad, has_master ? master_out : weight_out,
                               moment1_out, moment2_out, moment2_max_out, power1_out, power2_out, nullptr);
  if (has_master) {
    device.Alloc(weight_out, weight.dtype());
    copy_values(*master_out, weight_out);
  }
}

void add_adamw() {
  add_in_fp32<kAdamwId, Adamw, adamw>("adamw", kFloatTypes);
  for (DataType type : kFloatTypes) {
    // The beta powers and skip_update may be on the host.
    for (int input : {6, 7, 9}) variants("adamw").at(key(backend, type)).InputAt(input).backend = Backend::ALL_BACKEND;
  }
}
}  // namespace

// When Paddle says that a half-precision kernel is not registered, include its header and add a line here.
extern "C" void register_kernels(const char* device) {
  backend = TransToPhiBackend(CustomPlace(device, 0));
  borrow_cpu_kernels();
  add_adamw();
  WITH_GRAD(add, Add);
  WITH_GRAD(c_embedding, CEmbedding);
  WITH_GRAD(cross_entropy_with_softmax, CrossEntropyWithSoftmax);
  WITH_GRAD(expand, Expand);
  WITH_GRAD(gelu, Gelu);
  WITH_GRAD(layer_norm, LayerNorm);
  WITH_GRAD(linear_v2, LinearV2);
  WITH_GRAD(matmul, Matmul);
  WITH_GRAD(mean_all, MeanAll);
  WITH_GRAD(multiply, Multiply);
  WITH_GRAD(silu, Silu);
  WITH_GRAD(softmax, Softmax);
  WITH_GRAD(subtract, Subtract);
  WITH_GRAD(swiglu, SwiGLU);
  WITH_GRAD(tanh, Tanh);
  WITH_GRAD(tile, Tile);
  WITH_GRAD(transpose, Transpose);
  IN_FP32(abs, Abs);
  IN_FP32(add_n, AddN);
  IN_FP32(check_finite_and_unscale, CheckFiniteAndUnscale);
  IN_FP32(divide, Divide);
  IN_FP32(dropout, DropoutRaw);
  IN_FP32(dropout_grad, DropoutGradRaw);
  IN_FP32(embedding_grad, EmbeddingGrad);
  IN_FP32(gather, Gather);
  IN_FP32(gaussian, Gaussian);
  IN_FP32(mean, Mean);
  IN_FP32(reciprocal, Reciprocal);
  IN_FP32(square, Square);
  IN_FP32(squared_l2_norm, SquaredL2Norm);
  IN_FP32(sum, Sum);
  IN_FP32(sum_grad, ReduceSumGrad);
  IN_FP32(tril, Tril);
  IN_FP32(triu, Triu);
  IN_FP32(uniform, Uniform);
  IN_FP32(where, Where);
  // In fp32 too, because the CPU's kernel puts its output on the host.
  IN_FP32(masked_fill, MaskedFill, kFloatTypes);
  // And because these would call the device's copy once a row.
  IN_FP32(concat, Concat, kFloatTypes);
  IN_FP32(concat_grad, ConcatGrad, kFloatTypes);
}
