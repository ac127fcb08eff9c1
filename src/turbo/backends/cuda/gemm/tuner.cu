#include "turbo/backends/cuda/gemm/tuner.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <limits>
#include <memory>

namespace turbo::cuda {
namespace {

// Below this a product takes about as long as its launch, and timing it would choose by noise.
constexpr int64_t kSmallestTuned = 2 << 20;  // weights
constexpr int64_t kMostTokensTuned = 1024;
// What is left after this keeps its best guess, and is tuned at the next start.
constexpr std::chrono::seconds kBudget{5};

using Winners = std::map<std::string, std::string>;  // a line of the file: a class's name, and a choice's

Winners read_winners(const std::string& file) {
  Winners winners;
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    const size_t space = line.find(' ');
    if (space != std::string::npos) winners[line.substr(0, space)] = line.substr(space + 1);
  }
  return winners;
}

// Through a rename, since other engines may be reading or writing it.
void write_winners(const std::string& file, const Winners& winners) {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(file).parent_path(), ignored);
  const std::string partial = concat(file, ".", getpid(), ".", &winners);
  std::ofstream out(partial);
  for (const auto& [products, choice] : winners) out << products << ' ' << choice << '\n';
  out.close();
  if (!out || std::rename(partial.c_str(), file.c_str()) != 0) std::remove(partial.c_str());
}

// Times work as a graph, as decoding runs it. Launched one by one, short kernels would only show the host's pace.
class Stopwatch {
 public:
  Stopwatch(Device& device, cudaStream_t stream) : device_(device), stream_(stream) {}

  float microseconds(const std::function<void()>& work) {
    const auto destroy = [this](Device::Handle graph) { device_.destroy_graph(graph); };
    const std::unique_ptr<void, decltype(destroy)> graph(device_.capture_graph(stream_, work), destroy);
    check(cudaEventRecord(start_.get(), stream_), "timing a GEMM");
    device_.launch_graph(graph.get(), stream_);
    check(cudaEventRecord(stop_.get(), stream_), "timing a GEMM");
    check(cudaEventSynchronize(stop_.get()), "timing a GEMM");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "timing a GEMM");
    return milliseconds * 1000;
  }

 private:
  using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;
  static Event create() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreate(&event), "creating an event");
    return {event, cudaEventDestroy};
  }
  Device& device_;
  cudaStream_t stream_;
  Event start_ = create(), stop_ = create();
};

// `ops` are of one class, and have different matrices. Going round them keeps the weights out of the L2 cache.
size_t fastest(const std::vector<GemmChoice>& choices, const std::vector<Linear>& ops, bool log, Device& device,
               const Launcher& launcher) {
  const int launches = ops[0].x.rows > 128 ? 3 : 12;
  std::vector<float> times(choices.size(), std::numeric_limits<float>::infinity());
  Stopwatch stopwatch(device, launcher.stream);
  size_t next = 0;
  for (int heat = 0; heat < 3; ++heat) {
    const float best = *std::min_element(times.begin(), times.end());
    for (size_t i = 0; i < choices.size(); ++i) {
      if (times[i] > 1.25f * best) continue;
      const float time = stopwatch.microseconds([&] {
        for (int repeat = 0; repeat < launches; ++repeat) Gemm::launch(ops[next++ % ops.size()], choices[i], launcher);
      });
      times[i] = std::min(times[i], time / launches);
    }
  }
  for (size_t i = 0; log && i < choices.size(); ++i) {
    std::fprintf(stderr, "tune %s %s %.1f us\n", GemmClass(ops[0]).name().c_str(), choices[i].name().c_str(), times[i]);
  }
  return std::min_element(times.begin(), times.end()) - times.begin();
}

std::map<GemmClass, std::vector<Linear>> classify(const std::vector<Linear>& ops) {
  std::map<GemmClass, std::vector<Linear>> classes;
  for (Linear op : ops) {
    if (op.matrix->shape.rows * op.matrix->shape.columns < kSmallestTuned) continue;
    for (int64_t tokens = std::min(op.x.rows, kMostTokensTuned); tokens > 0;) {
      op.x = op.x.first_rows(tokens);
      op.out = op.out.first_rows(tokens);
      const GemmClass products(op);
      classes[products].push_back(op);
      tokens = products.tokens > 8 ? products.tokens / 2 : tokens > 2 ? 1 : 0;
    }
  }
  return classes;
}

}  // namespace

void tune(Gemm& gemm, const std::vector<Linear>& ops, const std::string& file, Device& device,
          const Launcher& launcher) {
  const bool log = std::getenv("TURBO_TUNE_LOG") != nullptr;
  const auto deadline = std::chrono::steady_clock::now() + kBudget;
  const Winners known = log ? Winners{} : read_winners(file);
  Winners winners = known;
  for (const auto& [products, members] : classify(ops)) {
    const std::vector<GemmChoice> choices = gemm.candidates(products, launcher);
    // The file can only pick among the candidates, so whatever it holds, the result is right.
    const auto winner = known.find(products.name());
    auto choice = std::find_if(choices.begin(), choices.end(), [&](const GemmChoice& candidate) {
      return winner != known.end() && candidate.name() == winner->second;
    });
    if (choice == choices.end()) {
      if (!log && std::chrono::steady_clock::now() > deadline) continue;
      choice = choices.begin() + fastest(choices, members, log, device, launcher);
      winners[products.name()] = choice->name();
    }
    gemm.choose(products, *choice);
  }
  if (!file.empty() && !log && winners != known) write_winners(file, winners);
}

}  // namespace turbo::cuda
