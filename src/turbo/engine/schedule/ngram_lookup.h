#pragma once

#include <cstdint>
#include <vector>

namespace turbo {

// Guesses that a sequence goes on as it did where its last few tokens came before. It follows that place for as long
// as it is right. Every call takes the same sequence, which only grows.
class NgramLookup {
 public:
  // Takes in the tokens that are new.
  void update(const std::vector<int32_t>& tokens);

  bool has_guess() const { return source_ > 0; }
  // The token that comes `ahead` places after the next. Past the end of the sequence, the repeat goes on repeating.
  int32_t guess(const std::vector<int32_t>& tokens, int ahead = 0) const {
    return tokens[source_ + ahead % (length_ - source_)];
  }

 private:
  int32_t& entry(const std::vector<int32_t>& tokens, int end, int order);
  int find(const std::vector<int32_t>& tokens);

  std::vector<int32_t> ends_;  // by hash, where an n-gram last ended. A later one may take its place.
  int length_ = 0;
  int source_ = 0;  // where the guess starts, or 0
};

}  // namespace turbo
