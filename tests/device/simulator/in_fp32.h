// Runs a CPU's fp32 kernel on device tensors of any floating type.
#pragma once

#include <cstring>
#include <list>

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/dense_tensor.h"

namespace simulated {
using namespace phi;
using Optional = paddle::optional<DenseTensor>;

inline bool is_half(DataType type) { return type == DataType::BFLOAT16 || type == DataType::FLOAT16; }
inline DataType widened(DataType type) { return is_half(type) ? DataType::FLOAT32 : type; }

template <class From, class To>
void convert(const DenseTensor& from, DenseTensor* to) {
  auto* source = static_cast<const From*>(from.data());
  auto* target = static_cast<To*>(to->data());
  for (int64_t i = 0, count = from.numel(); i < count; ++i) target[i] = To(source[i]);
}

inline void copy_values(const DenseTensor& from, DenseTensor* to) {
  PADDLE_ENFORCE_EQ(widened(from.dtype()) == widened(to->dtype()), true,
                    common::errors::Unimplemented("The simulated device converts only to and from fp32."));
  if (from.dtype() == to->dtype()) memmove(to->data(), from.data(), from.numel() * SizeOf(from.dtype()));
  else if (from.dtype() == DataType::BFLOAT16) convert<dtype::bfloat16, float>(from, to);
  else if (from.dtype() == DataType::FLOAT16) convert<dtype::float16, float>(from, to);
  else if (to->dtype() == DataType::BFLOAT16) convert<float, dtype::bfloat16>(from, to);
  else convert<float, dtype::float16>(from, to);
}

// The arguments of one call, in fp32 on the host. Only the results take device memory, as on a GPU.
class HostArguments {
 public:
  CPUContext& host = *static_cast<CPUContext*>(DeviceContextPool::Instance().Get(CPUPlace()));

  explicit HostArguments(const DeviceContext& device) : device_(device) { host.SetGenerator(device.GetGenerator()); }
  ~HostArguments() { host.SetGenerator(host_generator_); }

  template <class Attribute>
  const Attribute& stage(const Attribute& attribute) { return attribute; }

  DataType stage(const DataType& type) { return widened(type); }

  const DenseTensor& stage(const DenseTensor& input) {
    DenseTensor& staged = empty_like(input);
    if (input.has_allocation()) host.Alloc(&staged, staged.dtype());
    if (input.initialized()) copy_values(input, &staged);
    return staged;
  }

  Optional stage(const Optional& input) { return input ? Optional(stage(*input)) : Optional(); }

  DenseTensor* stage(DenseTensor* const& output) {
    return output ? results_.emplace_back(&empty_like(*output), output).first : nullptr;
  }

  template <class Tensor>
  std::vector<const Tensor*> stage(const std::vector<const Tensor*>& inputs) {
    std::vector<const Tensor*> staged;
    for (auto* input : inputs) staged.push_back(&stage(*static_cast<const DenseTensor*>(input)));
    return staged;
  }

  std::vector<DenseTensor*> stage(const std::vector<DenseTensor*>& outputs) {
    std::vector<DenseTensor*> staged;
    for (auto* output : outputs) staged.push_back(stage(output));
    return staged;
  }

  void copy_results_back() {
    for (auto [staged, output] : results_) {
      if (!staged->has_allocation()) continue;
      output->Resize(staged->dims());
      // Adam's beta powers stay on the host, as on a GPU.
      bool stays_on_host = output->initialized() && output->place() == CPUPlace();
      DataType type = widened(output->dtype()) == staged->dtype() ? output->dtype() : staged->dtype();
      if (!stays_on_host) device_.Alloc(output, type);
      if (staged->numel()) copy_values(*staged, output);
    }
  }

 private:
  DenseTensor& empty_like(const DenseTensor& tensor) {
    return tensors_.emplace_back(std::shared_ptr<Allocation>(), DenseTensorMeta(widened(tensor.dtype()), tensor.dims()));
  }

  const DeviceContext& device_;
  Generator* host_generator_ = host.GetGenerator();
  std::list<DenseTensor> tensors_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> results_;
};

// `Id` tells apart kernels with the same signature.
template <int Id, class Signature>
struct InFp32;

template <int Id, class... Arguments>
struct InFp32<Id, void(const CPUContext&, Arguments...)> {
  static inline void (*cpu_kernel)(const CPUContext&, Arguments...);

  static void run(const CustomContext& device, Arguments... arguments) {
    HostArguments staged(device);
    cpu_kernel(staged.host, staged.stage(arguments)...);
    staged.copy_results_back();
  }
};
}  // namespace simulated
