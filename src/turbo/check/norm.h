#pragma once

#include "turbo/check/rig.h"

namespace turbo::check {

struct NormCase {
  int tokens = 1;
  int width = 8;
  int picked = 0;  // how many rows to pick, at random; 0 for all, in order
};

std::string name_of(const NormCase& spec);
std::vector<NormCase> norm_cases();

// The rows range from all zeros, through those that epsilon rules, to those far beyond fp16.
class NormCheck {
 public:
  explicit NormCheck(const NormCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  std::vector<float> compute(Backend& backend) const;

  NormCase spec_;
  std::vector<float> x_, weight_, expected_;
  std::vector<int32_t> rows_;
};

struct GatherCase {
  int tokens = 1;
  int width = 8;
  int count = 8;
};

std::string name_of(const GatherCase& spec);
std::vector<GatherCase> gather_cases();

class GatherCheck {
 public:
  explicit GatherCheck(const GatherCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  std::vector<float> compute(Backend& backend) const;

  GatherCase spec_;
  std::vector<float> x_, expected_;
  std::vector<int32_t> columns_;
};

struct ScaleCase {
  int rows = 1;
  int columns = 1;
  bool from_f32 = false;  // or from the activation type
  bool add = false;
};

std::string name_of(const ScaleCase& spec);
std::vector<ScaleCase> scale_cases();

// Both tensors are columns in the middle of wider tables, whose other columns must stay as they were.
class ScaleCheck {
 public:
  explicit ScaleCheck(const ScaleCase& spec);

  OpLimits limits() const;
  double run(Backend& backend) const;

 private:
  std::vector<float> compute(Backend& backend) const;

  ScaleCase spec_;
  std::vector<float> x_, before_, expected_;
};

}  // namespace turbo::check
