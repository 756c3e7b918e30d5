#include "parallel/messages.h"

#include <algorithm>

#include "comm/all_gather.h"

namespace deltarelay::parallel {
namespace {

/// Copies what the rank sends to itself, and addresses the rest. Returns whether anything is left to transfer.
bool prepare(const Placement& placement, std::vector<Message>& sends, std::vector<Message>& receives,
             Launcher& launcher) {
  if (!launcher.live()) return false;
  const auto is_local = [&](const Message& message) { return message.peer == placement.rank; };
  auto receive = receives.begin();
  for (const Message& send : sends) {
    if (!is_local(send)) continue;
    receive = std::find_if(receive, receives.end(), is_local);
    launcher.copy(receive++->bytes, send.bytes);
  }
  for (std::vector<Message>* messages : {&sends, &receives}) {
    std::erase_if(*messages, [&](const Message& each) { return is_local(each) || each.bytes.elements() == 0; });
    for (Message& each : *messages) each.peer = placement.first_peer + each.peer * placement.peer_step;
  }
  return !sends.empty() || !receives.empty();
}

}  // namespace

void exchange(const Placement& placement, std::vector<Message> sends, std::vector<Message> receives,
              Launcher& launcher) {
  if (prepare(placement, sends, receives, launcher))
    placement.communicator->exchange(sends, receives, launcher.stream());
}

Communicator::Finish start_exchange(const Placement& placement, std::vector<Message> sends,
                                    std::vector<Message> receives, Launcher& launcher) {
  if (!prepare(placement, sends, receives, launcher)) return [] {};
  return placement.communicator->start_exchange(sends, receives, launcher.stream());
}

void all_gather(const Placement& placement, const TensorView& gathered, const TensorView& contribution,
                Launcher& launcher) {
  if (!launcher.live()) return;
  if (placement.peer_step == 1) return placement.communicator->all_gather(gathered, contribution, launcher.stream());
  // The communicator's own all-gather would involve ranks outside the layout.
  const AllGatherMessages messages(gathered, contribution, static_cast<int>(placement.layout.shards.size()));
  exchange(placement, messages.sends, messages.receives, launcher);
}

}  // namespace deltarelay::parallel
