#include "turbo/check/graph.h"

#include "ops/suite.h"

namespace turbo::test {
namespace {

using Graphs = BackendTest;

TEST_P(Graphs, ReplayFollowsChangedTablesExactlyAsDirectLaunchesDo) {
  EXPECT_NO_THROW(compare_replay(*open_prepared(GetParam(), replay_limits())));
}

INSTANTIATE_TEST_SUITE_P(cuda, Graphs, testing::Values(BackendKind::cuda));

}  // namespace
}  // namespace turbo::test
