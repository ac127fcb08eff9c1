#include "turbo/cache/page_pool.h"

#include <gtest/gtest.h>

#include "turbo/core/error.h"

namespace turbo {
namespace {

TEST(PagePool, ReusesTheLastFreedPageBeforeTouchingANewOne) {
  PagePool pool(8);
  for (const PageId page : {0, 1, 2}) EXPECT_EQ(pool.allocate(), page);
  pool.release(0);
  pool.release(1);
  for (const PageId page : {1, 0, 3}) EXPECT_EQ(pool.allocate(), page);
}

TEST(PagePool, FreesAPageWithItsLastHolder) {
  PagePool pool(1);
  const PageId page = pool.allocate();
  pool.retain(page);
  pool.release(page);
  EXPECT_EQ(pool.in_use(), 1);
  EXPECT_TRUE(pool.take_freed().empty());
  pool.release(page);
  EXPECT_EQ(pool.in_use(), 0);
  EXPECT_EQ(pool.take_freed(), std::vector<PageId>{page});
  EXPECT_TRUE(pool.take_freed().empty());
}

TEST(PagePool, EvictsTheLeastRecentlyUsedOnlyWhenNoneIsFree) {
  PagePool pool(4);
  for (int i = 0; i < 3; ++i) pool.keep(pool.allocate());
  for (const PageId page : {0, 1, 2}) pool.release(page);
  pool.retain(0);
  pool.release(0);
  EXPECT_EQ(pool.cached(), 3);
  EXPECT_TRUE(pool.take_freed().empty());
  for (const PageId page : {3, 1, 2, 0}) EXPECT_EQ(pool.allocate(), page);
  EXPECT_EQ(pool.take_freed(), (std::vector<PageId>{1, 2, 0}));
}

TEST(PagePool, ThrowsOnMisuse) {
  PagePool pool(1);
  EXPECT_THROW(pool.retain(0), Error);
  EXPECT_THROW(pool.release(0), Error);
  pool.allocate();
  EXPECT_THROW(pool.allocate(), Error);
}

TEST(PagePool, AuditFindsALeak) {
  PagePool pool(2);
  pool.allocate();
  EXPECT_NO_THROW(pool.audit({1, 0}));
  EXPECT_THROW(pool.audit({0, 0}), Error);
}

}  // namespace
}  // namespace turbo
