#include "turbo/backends/cards.h"

#include <gtest/gtest.h>

#include <fstream>

#include "support/environment.h"

namespace turbo::test {
namespace {

// The name of the library that a card gets from these, or else the error's message.
std::string library_for(int architecture, const std::vector<std::string>& built, const std::string& cap = "") {
  const TemporaryFolder folder;
  for (const std::string& name : built) std::ofstream(folder.path() / ("libturbo_cuda_" + name + ".so"));
  try {
    const std::string path = choose_cuda_library({0, "Some card", "", architecture}, folder.path(), cap);
    return std::filesystem::path(path).stem().string().substr(std::string("libturbo_cuda_").size());
  } catch (const DeviceError& error) {
    return error.what();
  }
}

const std::vector<std::string> kAll = {"sm_70", "sm_75", "sm_80", "sm_90a"};

TEST(Cards, EachGetsTheNewestLibraryThatItCanRun) {
  EXPECT_EQ(library_for(70, kAll), "sm_70");
  EXPECT_EQ(library_for(75, kAll), "sm_75");
  EXPECT_EQ(library_for(89, kAll), "sm_80");
  EXPECT_EQ(library_for(90, kAll), "sm_90a");
  EXPECT_EQ(library_for(120, kAll), "sm_80");
  EXPECT_EQ(library_for(90, {"sm_70"}), "sm_70");
}

TEST(Cards, TurboArchIsACapAndNoDemand) {
  EXPECT_EQ(library_for(90, kAll, "sm_75"), "sm_75");
  EXPECT_EQ(library_for(90, kAll, "sm_90"), "sm_90a");
  EXPECT_EQ(library_for(70, kAll, "sm_80"), "sm_70");
  EXPECT_NE(library_for(90, kAll, "volta").find("TURBO_ARCH: expected"), std::string::npos);
}

TEST(Cards, ACardWithNoLibraryIsToldWhatToBuild) {
  EXPECT_NE(library_for(70, {"sm_80"}).find("TURBO_CUDA_ARCHS=sm_70"), std::string::npos);
  EXPECT_NE(library_for(86, {}).find("TURBO_CUDA_ARCHS=sm_80"), std::string::npos);
  EXPECT_NE(library_for(61, kAll).find("Some card is sm_61"), std::string::npos);
}

TEST(Cards, HidingThemAllIsNoFault) {
  const ScopedVariable hidden("CUDA_VISIBLE_DEVICES", "");
  const CardSearch search = find_cards();
  EXPECT_TRUE(search.cards.empty());
  EXPECT_FALSE(search.unusable);
}

}  // namespace
}  // namespace turbo::test
