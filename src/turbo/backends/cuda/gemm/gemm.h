// The Linear op: which kernels could serve a product, and which one does.
#pragma once

#include <map>
#include <tuple>

#include "turbo/backends/cuda/gemm/kernel.h"

namespace turbo::cuda {

// Products that are tuned as one: the same matrix shape, and tokens up to the same power of two, or beyond 1,024, the
// same multiple of 256.
struct GemmClass {
  explicit GemmClass(const Linear& op);
  auto key() const { return std::tie(bits, group, rows, columns, tokens); }
  bool operator<(const GemmClass& other) const { return key() < other.key(); }
  std::string name() const;

  int bits, group;
  int64_t rows, columns, tokens;
};

struct GemmChoice {
  const GemmKernel* kernel = nullptr;  // or else one of the last two is set
  int splits = 1;                      // of the columns, among blocks
  int large_rows = 0;
  int pipelined_tokens = 0;

  std::string name() const;
};

class Gemm {
 public:
  Gemm();  // loads every kernel

  // Each is right for every product of the class. The first is the best guess.
  std::vector<GemmChoice> candidates(const GemmClass& products, const Launcher& launcher) const;
  void choose(const GemmClass& products, const GemmChoice& choice) { chosen_.insert_or_assign(products, choice); }

  void launch(const Linear& op, const Launcher& launcher);
  static void launch(const Linear& op, const GemmChoice& choice, const Launcher& launcher);

 private:
  struct Loaded {
    GemmKernel kernel;
    int resident;  // blocks on one multiprocessor
  };

  struct Guess {
    GemmChoice choice;
    double cost;  // relative
  };

  static void guess_large(const GemmClass& products, const Launcher& launcher, std::vector<Guess>& guesses);
  static void guess_splits(const Loaded& loaded, const GemmClass& products, const Launcher& launcher,
                           std::vector<Guess>& guesses);

  std::map<std::pair<int, int>, std::vector<Loaded>> kernels_;  // by bits and group
  std::map<GemmClass, GemmChoice> chosen_;
};

}  // namespace turbo::cuda
