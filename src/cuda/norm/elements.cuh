// The gated norm one element at a time, for any type, size and strides. A row is read twice.
#pragma once

#include "cuda/norm/rows.cuh"

namespace deltarelay::cuda::norm {

struct ElementRow {
  const TensorView& tensor;
  int64_t offset;

  [[nodiscard]] DELTARELAY_DEVICE float operator[](int64_t column) const {
    return load_float(tensor.data, tensor.dtype, offset + column * column_stride(tensor));
  }

  DELTARELAY_DEVICE void store(int64_t column, float value) const {
    store_float(tensor.data, tensor.dtype, offset + column * column_stride(tensor), value);
  }
};

template <class Call, class Work>
DELTARELAY_DEVICE void for_each_column(const Arguments<Call>& arguments, bool exists, Work work) {
  DELTARELAY_NO_UNROLL
  for (int64_t column = arguments.member(); exists && column < arguments.columns; column += arguments.group_size()) {
    work(column);
  }
}

static __global__ void __launch_bounds__(kThreads) element_forward(const __grid_constant__ ForwardArguments arguments) {
  const GatedNormInputs& inputs = arguments.call.inputs;
  arguments.for_each_row([&](const auto& offsets, bool exists) {
    const ElementRow x{inputs.x, offsets[0]}, gate{inputs.gate, offsets[1]}, output{arguments.call.output, offsets[2]};
    float squares = 0;
    for_each_column(arguments, exists, [&](int64_t at) { squares += x[at] * x[at]; });
    const float scale = arguments.scale(squares);
    for_each_column(arguments, exists, [&](int64_t at) {
      output.store(at, x[at] * scale * arguments.weight(at) * Gate::of(gate[at], inputs).value);
    });
  });
}

/// Each group writes one share.
static __global__ void __launch_bounds__(kThreads)
    element_backward(const __grid_constant__ BackwardArguments arguments) {
  const GatedNormBackward& call = arguments.call;
  const int64_t share = (block_index() * arguments.groups() + arguments.group()) * arguments.columns;
  for_each_column(arguments, arguments.shares != nullptr, [&](int64_t at) { arguments.shares[share + at] = 0; });
  arguments.for_each_row([&](const auto& offsets, bool exists) {
    const ElementRow x{call.inputs.x, offsets[0]}, gate{call.inputs.gate, offsets[1]};
    const ElementRow grad_output{call.grad_output, offsets[2]};
    const ElementRow grad_x{call.grad_x, offsets[3]}, grad_gate{call.grad_gate, offsets[4]};
    float squares = 0;
    float products = 0;
    for_each_column(arguments, exists, [&](int64_t at) {
      squares += x[at] * x[at];
      products += grad_output[at] * Gate::of(gate[at], call.inputs).value * arguments.weight(at) * x[at];
    });
    const float scale = arguments.scale(squares);
    const float mean = arguments.mean(products) * scale;
    for_each_column(arguments, exists, [&](int64_t at) {
      const Gate activated = Gate::of(gate[at], call.inputs);
      const float normed = x[at] * scale;
      const float incoming = grad_output[at];
      const float weight = arguments.weight(at);
      grad_gate.store(at, incoming * normed * weight * activated.slope);
      grad_x.store(at, scale * (incoming * activated.value * weight - normed * mean));
      if (arguments.shares != nullptr) arguments.shares[share + at] += incoming * activated.value * normed;
    });
  });
}

}  // namespace deltarelay::cuda::norm
