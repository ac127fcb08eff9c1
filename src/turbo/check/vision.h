// A vision encoder's light ops.
#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

struct PatchesCase {
  PatchGrid grid;
  int first_row = 0;
  int rows = 1;
  int patch = 1;
  int side = 1;
  int hidden = 8;
};

std::string name_of(const PatchesCase& spec);
std::vector<PatchesCase> patches_cases();

// There are only the tiles that its rows reach.
class PatchesCheck {
 public:
  explicit PatchesCheck(const PatchesCase& spec);

  OpLimits limits() const { return {spec_.rows, 1}; }
  double run(Backend& backend) const;

 private:
  struct Result {
    std::vector<float> patches, residual;
  };

  Result compute(Backend& backend) const;

  PatchesCase spec_;
  std::vector<uint8_t> pixels_;
  std::vector<float> positions_, class_token_;
  Result expected_;
};

struct AddAndNormCase {
  int rows = 1;
  int width = 8;
  bool bias = false;
  bool gains = false;
};

std::string name_of(const AddAndNormCase& spec);
std::vector<AddAndNormCase> add_and_norm_cases();

// The rows range from all zeros, through those that epsilon rules, to those far beyond fp16. None has a mean of 0.
class AddAndNormCheck {
 public:
  explicit AddAndNormCheck(const AddAndNormCase& spec);

  OpLimits limits() const { return {spec_.rows, 1}; }
  double run(Backend& backend) const;

 private:
  struct Result {
    std::vector<float> residual, x;
  };

  Result compute(Backend& backend) const;

  AddAndNormCase spec_;
  std::vector<float> residual_, x_, gains_, weight_, bias_;
  Result expected_;
};

struct PatchRopeCase {
  PatchGrid grid;
  int first_row = 0;
  int rows = 1;
  int heads = 1;
  int head_dim = 8;
  bool norm = false;
  bool turn = true;
};

std::string name_of(const PatchRopeCase& spec);
std::vector<PatchRopeCase> patch_rope_cases();

// Queries and keys lie in one table with values, which must stay as they were.
class PatchRopeCheck {
 public:
  explicit PatchRopeCheck(const PatchRopeCase& spec);

  OpLimits limits() const { return {spec_.rows, 1}; }
  double run(Backend& backend) const;

 private:
  int width() const { return spec_.heads * spec_.head_dim; }
  std::vector<float> compute(Backend& backend) const;

  PatchRopeCase spec_;
  std::vector<float> qkv_, q_norm_, k_norm_, expected_;
};

}  // namespace turbo::check
