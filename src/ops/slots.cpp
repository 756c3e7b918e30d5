#include "ops/slots.h"

#include <algorithm>
#include <initializer_list>

#include "ops/slot_values.h"

namespace deltarelay {
namespace {

/// Checks the shapes and types of `Slots`, and restates them for the kernels.
class SlotShapes {
 public:
  SlotShapes(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots, const Pool& pool,
             Phase phase)
      : check_(check), tokens_(tokens), slots_(slots), pool_(pool) {
    const bool indexed = slots.state_indices.present();
    check.at_most("the pool", pool.states.view.shape[0], limits::kDocuments, "slots");
    sequences_ = {.count = documents.count,
                  .tokens = documents.tokens,
                  .slots = indexed ? pool.states.view.shape[0] : documents.count,
                  .padding_slot = slots.padding_slot,
                  .cu_seqlens = documents.cu_seqlens,
                  .state_indices = slots.state_indices,
                  .has_initial_state = slots.has_initial_state};
    check_states(phase);
    if (phase == Phase::prefill) {
      refuse_given({accepted(), drafts(), draft_indices(), parents()}, "in prefill");
      check_checkpoints();
      return;
    }
    if (slots.checkpoint_indices.present() || slots.checkpoint_every != 0) {
      check.fail("checkpoint_indices and checkpoint_every must be absent in decoding, got one");
    }
    refuse_given({offsets(), {"checkpoint_states", slots.checkpoint_states}}, "in decoding");
    check_drafts();
    if (documents.host_boundaries.empty() && !sequences_.packed()) {
      check_draft_length(check, {sequences_, options_}, pool, documents.tokens);
    }
  }

  [[nodiscard]] CheckedSlots result() const { return {sequences_, options_}; }

 private:
  [[nodiscard]] Argument accepted() const { return {"num_accepted_tokens", slots_.num_accepted_tokens}; }
  [[nodiscard]] Argument drafts() const { return {"draft_states", slots_.draft_states}; }
  [[nodiscard]] Argument draft_indices() const { return {"draft_indices", slots_.draft_indices}; }
  [[nodiscard]] Argument parents() const { return {"draft_parents", slots_.draft_parents}; }
  [[nodiscard]] Argument offsets() const { return {"checkpoint_offsets", slots_.checkpoint_offsets}; }

  void refuse_given(std::initializer_list<Argument> arguments, const char* where) const {
    for (const auto& [name, view] : arguments) {
      if (view.present()) check_.fail(name, " must be absent ", where, ", got a tensor");
    }
  }

  void check_indices(Argument indices, int dims, const char* symbols) const {
    check_.dims(indices, dims, symbols);
    if (indices.view.shape[0] != sequences_.count) {
      check_.fail(indices.name, " must have shape ", symbols, " with N = ", sequences_.count, ", got ",
                  shape_of(indices.view));
    }
    check_.integer(indices);
    check_.same_device(indices, tokens_);
  }

  void check_states(Phase phase) {
    const Argument states{"state_indices", slots_.state_indices};
    if (phase == Phase::decode && sequences_.has_drafts()) {
      check_indices(states, 2, "[N, S]");
      if (states.view.shape[1] == 0) check_.fail("state_indices must have a column, got shape ", shape_of(states.view));
      sequences_.stop_indices = states.view;
    } else if (phase == Phase::prefill || states.view.present() || slots_.padding_slot != kNoSlot ||
               slots_.draft_states.present() || accepted().view.present()) {
      check_indices(states, 1, phase == Phase::decode ? "[N] or [N, S]" : "[N]");
    }
    if (const Argument history{"has_initial_state", slots_.has_initial_state}; history.view.present()) {
      check_.shape(history, {sequences_.count}, "[N]");
      check_.dtype(history, DType::boolean);
      check_.same_device(history, tokens_);
    }
    if (pool_.width == 0 && slots_.history_first) check_.fail("history_first must be absent for a recurrence, got it");
  }

  /// States like the pool's, after `leading` other dimensions. Without indices, sequence n takes row n.
  void check_stop_states(Argument states, int leading, const char* symbols, Argument indices) const {
    const Shape model = shape_of(pool_.states.view).subspan(1);
    check_.tensor(states);
    const Shape shape = shape_of(states.view);
    if (shape.size() != model.size() + leading || !std::ranges::equal(shape.subspan(leading), model)) {
      check_.fail(states.name, " must have shape ", symbols, " with states of shape ", model, ", got ", shape);
    }
    check_.floating(states);
    check_.same_device(states, tokens_);
    check_.at_most(states.name, shape[0], limits::kDocuments, "rows");
    if (!indices.view.present() && shape[0] < sequences_.count) {
      check_.fail(states.name, " must have N = ", sequences_.count, " rows without ", indices.name, ", got ", shape[0]);
    }
  }

  void check_checkpoints() {
    const Argument indices{"checkpoint_indices", slots_.checkpoint_indices};
    const Argument states{"checkpoint_states", slots_.checkpoint_states};
    const std::int64_t every = slots_.checkpoint_every;
    if (offsets().view.present()) {
      if (every != 0) check_.fail("checkpoint_every must be absent with checkpoint_offsets, got ", every);
      const bool one_each = offsets().view.dims != 2;
      check_indices(offsets(), one_each ? 1 : 2, "[N] or [N, C]");
      if (indices.view.present() || !one_each || !states.view.present()) {
        check_.shape(indices, shape_of(offsets().view), one_each ? "[N]" : "[N, C]");
        check_indices(indices, indices.view.dims, "[N] or [N, C]");
      }
      check_.at_most(offsets().name, offsets().view.shape[1], limits::kTokens, "columns");
      options_.stop_offsets = one_each ? offsets().view.unsqueeze(1) : offsets().view;
      sequences_.stop_indices = one_each ? indices.view.unsqueeze(1) : indices.view;
    } else if (indices.view.present() || states.view.present() || every != 0) {
      check_indices(indices, 2, "[N, C]");
      if (every < 1) check_.fail("checkpoint_every must be at least 1 without checkpoint_offsets, got ", every);
      if (every <= sequences_.tokens && indices.view.elements() > 0) {
        sequences_.stop_indices = indices.view;
        sequences_.stop_every = every;
      }
    }
    if (!states.view.present()) return;
    check_stop_states(states, 1, "[rows, ...]", indices);
    check_.writable({states}, {pool_.states});
    options_.stop_states = states.view;
  }

  void check_drafts() {
    if (drafts().view.present()) {
      check_draft_states();
    } else {
      refuse_given({draft_indices()}, "without draft_states");
    }
    if (accepted().view.present()) {
      if (!sequences_.has_drafts() && !slots_.history_first.value_or(false)) {
        check_.fail("num_accepted_tokens must come with state_indices [N, S]",
                    pool_.width > 0 ? " or history_first" : "", ", got it without");
      }
      check_indices(accepted(), 1, "[N]");
      (sequences_.has_drafts() ? sequences_.num_accepted_tokens : options_.window_accepted) = accepted().view;
    }
    if (!parents().view.present()) return;
    if (!Requests{sequences_, options_}.has_drafts()) {
      check_.fail("draft_parents must come with draft_states or state_indices [N, S], got it alone");
    }
    check_indices(parents(), 2, "[N, S]");
    options_.draft_parents = parents().view;
  }

  void check_draft_states() {
    const TensorView& states = drafts().view;
    if (sequences_.has_drafts()) {
      check_.fail("state_indices must have shape [N] with draft_states, got ", shape_of(slots_.state_indices));
    }
    refuse_given({accepted()}, "with draft_states");
    check_stop_states(drafts(), 2, "[rows, S, ...]", draft_indices());
    if (states.shape[1] == 0) check_.fail("draft_states must have S of at least 1, got shape ", shape_of(states));
    if (draft_indices().view.present()) check_indices(draft_indices(), 1, "[N]");
    options_.stop_states = resized(states, 1, 1).select(1, 0);
    options_.drafts = states.shape[1];
    options_.draft_stride = states.strides[1];
    options_.draft_indices = draft_indices().view;
    // A chain's windows may slide over one row of columns, since they agree where they overlap.
    const bool slides = pool_.width > 0 && !parents().view.present() && !slots_.history_first.value_or(false) &&
                        states.shape[3] > 0 && states.strides[1] == states.strides[3];
    const TensorView written =
        slides ? resized(options_.stop_states, 2, states.shape[1] + states.shape[3] - 1) : states;
    check_.writable({{drafts().name, written}}, {pool_.states});
  }

  const Checker& check_;
  Argument tokens_;
  const Slots& slots_;
  const Pool& pool_;
  Sequences sequences_;
  SlotOptions options_;
};

}  // namespace

CheckedSlots checked_slots(const Checker& check, Argument tokens, const Documents& documents, const Slots& slots,
                           const Pool& pool, Phase phase) {
  const CheckedSlots checked = SlotShapes(check, tokens, documents, slots, pool, phase).result();
  if (tokens.view.device.type == DeviceType::cpu)
    check_values(check, {checked.sequences, checked.options}, slots, pool);
  return checked;
}

}  // namespace deltarelay
