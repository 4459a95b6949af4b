// One rank of a Gloo allreduce on its ibverbs transport: gloo_allreduce RANK RANKS FOLDER

#include <gloo/allreduce_ring.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

int main(int /*count*/, char** words) {
  const int rank = std::stoi(words[1]);
  const int ranks = std::stoi(words[2]);
  gloo::rendezvous::FileStore store(words[3]);
  auto device = gloo::transport::ibverbs::CreateDevice({.name = "verbena0", .port = 1, .index = 1});
  const auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
  context->connectFullMesh(store, device);

  std::vector<int> numbers(100'000, rank + 1);
  gloo::AllreduceRing<int> allreduce(context, {numbers.data()}, static_cast<int>(numbers.size()));
  allreduce.run();
  // Neither algorithm waits for its last send, and each aborts if it is destroyed before that has
  // completed. So the ranks meet, and leave without destroying them.
  gloo::BarrierAllToAll barrier(context);
  barrier.run();

  std::_Exit(std::ranges::count(numbers, ranks * (ranks + 1) / 2) == std::ssize(numbers) ? 0 : 1);
}
