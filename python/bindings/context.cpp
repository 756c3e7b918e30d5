#include "deltarelay/context.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <exception>
#include <stdexcept>
#include <utility>

#include "bindings.h"
#include "ops/comparison.h"
#include "ops/context.h"
#include "results.h"

namespace deltarelay::python {
namespace {

using namespace nb::literals;

/// Passes messages as tensors to a Python `Transport`, which works on PyTorch's current stream: that of the call.
class TransportCommunicator final : public Communicator {
 public:
  explicit TransportCommunicator(nb::object transport)
      : transport_(std::move(transport)),
        rank_(nb::cast<int>(transport_.attr("rank"))),
        size_(nb::cast<int>(transport_.attr("size"))) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(const TensorView& gathered, const TensorView& contribution, void* /*stream*/) override {
    const nb::gil_scoped_acquire locked;
    transport_.attr("all_gather")(Invocation::tensor_over(gathered), Invocation::tensor_over(contribution));
  }

  void exchange(std::span<const Message> sends, std::span<const Message> receives, void* stream) override {
    start_exchange(sends, receives, stream)();
  }

  Finish start_exchange(std::span<const Message> sends, std::span<const Message> receives, void* /*stream*/) override {
    const nb::gil_scoped_acquire locked;
    const auto release = [](PyObject* object) {
      const nb::gil_scoped_acquire relocked;
      Py_DECREF(object);
    };
    const std::shared_ptr<PyObject> finish(
        transport_.attr("exchange")(list_of(sends), list_of(receives)).release().ptr(), release);
    return [finish] {
      const nb::gil_scoped_acquire relocked;
      if (finish.get() != Py_None) nb::handle(finish.get())();
    };
  }

 private:
  static nb::list list_of(std::span<const Message> messages) {
    nb::list result;
    for (const Message& message : messages) {
      result.append(nb::make_tuple(message.peer, Invocation::tensor_over(message.bytes)));
    }
    return result;
  }

  nb::object transport_;  // Only a Python object owns this communicator, so the lock is held when it is destroyed.
  int rank_;
  int size_;
};

constexpr const char* kBuild = "build_cp_context";

/// An option that is not given keeps its default.
template <class Value>
void convert(const nb::dict& given, const char* name, Value& result, const char* expected) {
  if (!given.contains(name)) return;
  const nb::object value = given[name];
  if (!nb::try_cast(value, result)) throw_type_error(kBuild, name, expected, value);
}

void build_context(Context* memory, nb::handle cu_seqlens, const std::shared_ptr<Communicator>& communicator,
                   const nb::dict& given) {
  TensorView boundaries;
  ContextOptions options;
  std::exception_ptr error;
  try {
    convert(given, "method", options.method, "a string");
    convert(given, "allgather_group_size", options.allgather_group_size, "a 32-bit integer");
    convert(given, "layout", options.layout, "a string");
    convert(given, "shard_sizes", options.shard_sizes, "a sequence of integers");
    convert(given, "ulysses_degree", options.ulysses_degree, "a 32-bit integer");
    convert(given, "num_decodes", options.num_decodes, "an integer");
    convert(given, "attention_method", options.attention_method, "a string");
    convert(given, "check_calls", options.check_calls, "a bool");
    convert(given, "watch_calls", options.watch_calls, "a bool");
    boundaries = view_of(cu_seqlens, kBuild, "cu_seqlens");
  } catch (const std::invalid_argument&) {
    error = std::current_exception();
  }

  // After an error the boundaries are absent, so building fails, and in doing so tells the other ranks.
  const nb::gil_scoped_release unlocked;
  try {
    new (memory) Context(boundaries, communicator, options);
  } catch (const std::invalid_argument&) {
    std::rethrow_exception(error ? error : std::current_exception());
  }
}

std::vector<std::pair<std::int64_t, std::int64_t>> shard_ranges(const Context& context) {
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const Range& range : context.shard()) ranges.emplace_back(range.begin, range.end);
  return ranges;
}

nb::object gather(const Context& context, nb::handle local, int dim) {
  Gather call{.context = &context, .local = view_of(local, "gather", "local"), .dim = dim};
  TensorView whole = call.local;
  if (dim >= 0 && dim < whole.dims) whole.shape[dim] = context.tokens();
  Results results(nb::borrow(local), call.local);
  results.like(whole, call.whole);
  return results.run(call)[0];
}

nb::object share_states(const Context& context, nb::handle final_state) {
  ShareStates call{.context = &context, .final_state = view_of(final_state, "share_states", "final_state")};
  Results results(nb::borrow(final_state), call.final_state);
  results.like(call.final_state, call.shared);
  return results.run(call)[0];
}

}  // namespace

void bind_context(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator").def_prop_ro("rank", &Communicator::rank);
  module.def("transport_communicator", [](nb::object transport) -> std::shared_ptr<Communicator> {
    return std::make_shared<TransportCommunicator>(std::move(transport));
  });
  module.def("thread_communicators", [](int ranks, std::int64_t timeout_seconds) {
    return make_thread_communicators(ranks, std::chrono::seconds(timeout_seconds));
  });

  nb::class_<Context>(module, "Context")
      .def("__init__", &build_context, "cu_seqlens"_a.none(), "communicator"_a, "options"_a)
      .def_prop_ro("tokens", &Context::tokens)
      .def_prop_ro("shard", &shard_ranges)
      .def_prop_ro("copied_tokens", &Context::copied_tokens)
      .def_prop_ro("method", [](const Context& context) { return context.options().method; })
      .def_prop_ro("splits_heads", [](const Context& context) { return context.options().ulysses_degree > 1; })
      .def_prop_ro("differs_from_zigzag_row", &differs_from_zigzag_row)
      .def_prop_ro("compared_calls", &compared_calls)
      .def("name_forward", &name_forward, "place"_a)
      .def("refuse_call", &Context::refuse_call, nb::call_guard<nb::gil_scoped_release>())
      .def("gather", &gather, "local"_a.none(), "dim"_a)
      .def("share_states", &share_states, "final_state"_a.none());
}

}  // namespace deltarelay::python
