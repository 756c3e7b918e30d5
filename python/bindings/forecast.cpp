#include "parallel/forecast.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "parallel/forecast_attention.h"
#include "parallel/forecast_sparse.h"
#include "parallel/forecast_step.h"

namespace deltarelay::python {

void bind_forecast(nanobind::module_& module) {
  using namespace parallel;
  using nanobind::arg;
  using nanobind::class_;
  class_<Wire>(module, "Wire")
      .def_rw("latency_seconds", &Wire::latency_seconds)
      .def_rw("bytes_per_second", &Wire::bytes_per_second);
  class_<Costs>(module, "Costs")
      .def(nanobind::init<>())
      .def_rw("value_heads", &Costs::value_heads)
      .def_rw("key_dim", &Costs::key_dim)
      .def_rw("value_dim", &Costs::value_dim)
      .def_rw("ranks_per_node", &Costs::ranks_per_node)
      .def_rw("inside_node", &Costs::inside_node)
      .def_rw("between_nodes", &Costs::between_nodes);
  class_<Activity>(module, "Activity")
      .def_ro("sender", &Activity::sender)
      .def_ro("receiver", &Activity::receiver)
      .def_ro("begin_seconds", &Activity::begin_seconds)
      .def_ro("end_seconds", &Activity::end_seconds);
  class_<PassForecast>(module, "PassForecast")
      .def_ro("rounds", &PassForecast::rounds)
      .def_ro("total_bytes", &PassForecast::total_bytes)
      .def_ro("memory_bytes", &PassForecast::memory_bytes)
      .def_ro("seconds", &PassForecast::seconds)
      .def_ro("activities", &PassForecast::activities);
  class_<Forecast>(module, "Forecast")
      .def_ro("method", &Forecast::method)
      .def_ro("is_automatic", &Forecast::is_automatic)
      .def_ro("forward", &Forecast::forward)
      .def_ro("backward", &Forecast::backward);
  class_<AttentionForecast>(module, "AttentionForecast")
      .def_ro("method", &AttentionForecast::method)
      .def_ro("is_automatic", &AttentionForecast::is_automatic)
      .def_ro("held_areas", &AttentionForecast::held_areas)
      .def_ro("areas", &AttentionForecast::areas)
      .def_ro("area_in_step", &AttentionForecast::area_in_step)
      .def_ro("rounds", &AttentionForecast::rounds)
      .def_ro("forward_bytes", &AttentionForecast::forward_bytes)
      .def_ro("backward_bytes", &AttentionForecast::backward_bytes)
      .def_ro("key_bytes", &AttentionForecast::key_bytes)
      .def_ro("forward_seconds", &AttentionForecast::forward_seconds)
      .def_ro("backward_seconds", &AttentionForecast::backward_seconds)
      .def_ro("waiting_seconds", &AttentionForecast::waiting_seconds);
  class_<SparsePassForecast>(module, "SparsePassForecast")
      .def_ro("name", &SparsePassForecast::name)
      .def_ro("held_areas", &SparsePassForecast::held_areas)
      .def_ro("areas", &SparsePassForecast::areas)
      .def_ro("rounds", &SparsePassForecast::rounds)
      .def_ro("bytes", &SparsePassForecast::bytes)
      .def_ro("key_bytes", &SparsePassForecast::key_bytes)
      .def_ro("kernel_seconds", &SparsePassForecast::kernel_seconds)
      .def_ro("transfer_seconds", &SparsePassForecast::transfer_seconds);
  class_<StepPart>(module, "StepPart").def_ro("name", &StepPart::name).def_ro("seconds", &StepPart::seconds);
  class_<StepForecast>(module, "StepForecast")
      .def_ro("parts", &StepForecast::parts)
      .def_ro("seconds", &StepForecast::seconds)
      .def_ro("slowest", &StepForecast::slowest)
      .def_ro("parameters", &StepForecast::parameters)
      .def_ro("product_flop", &StepForecast::product_flop);
  module.def("forecast", [](const std::vector<std::int64_t>& boundaries, int ranks, const std::string& layout,
                            const std::string& method, int group_size, int degree, const Costs& costs) {
    return forecast(boundaries, ranks,
                    {.method = method, .allgather_group_size = group_size, .layout = layout, .ulysses_degree = degree},
                    costs);
  });
  // `sizes` is H, HK, D and DV. The mask is causal, and with `window` a query sees so many earlier keys.
  // `latent` is the size of a latent, and of the part of a key that all heads share.
  module.def(
      "attention_forecast",
      [](const std::vector<std::int64_t>& boundaries, int ranks, const std::string& layout, const std::string& method,
         int degree, std::array<int, 4> sizes, std::optional<int> window, const Costs& costs,
         std::optional<std::array<int, 2>> latent) {
        AttentionLayer layer{sizes[0], sizes[1], sizes[2], sizes[3], causal_window(window)};
        if (latent) layer.latent = {(*latent)[0], (*latent)[1]};
        return forecast(boundaries, ranks, {.layout = layout, .ulysses_degree = degree, .attention_method = method},
                        layer, costs);
      },
      arg("boundaries"), arg("ranks"), arg("layout"), arg("method"), arg("degree"), arg("sizes"), arg("window").none(),
      arg("costs") = Costs{}, arg("latent") = nanobind::none());
  // `sizes` is the fields of `SparseLayer`.
  module.def("sparse_forecast", [](const std::vector<std::int64_t>& boundaries, int ranks, const std::string& layout,
                                   std::array<int, 8> sizes, const Costs& costs) {
    const SparseLayer layer{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], sizes[7]};
    return forecast(boundaries, ranks, {.layout = layout}, layer, costs);
  });
  module.def("step_forecast",
             [](const std::vector<std::int64_t>& boundaries, int ranks, const std::string& layout, int degree,
                const Settings& settings, const std::string& checkpointing, bool frozen, const Costs& costs) {
               return forecast(boundaries, ranks, {.layout = layout, .ulysses_degree = degree}, model_of(settings),
                               {checkpointing, frozen}, costs);
             });
}

}  // namespace deltarelay::python
