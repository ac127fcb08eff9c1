#include "turbo/cache/page_cache.h"

#include <gtest/gtest.h>

namespace turbo {
namespace {

using Tokens = std::vector<int32_t>;
using Pages = std::vector<PageId>;

constexpr int kTokensAPage = 2;

int size(const Tokens& tokens) { return static_cast<int>(tokens.size()); }

PageTable compute(PageCache& cache, const Tokens& tokens) {
  PageTable table;
  cache.grow(table, size(tokens));
  cache.release(cache.publish(table, tokens, size(tokens)));
  return table;
}

Pages hits(PageCache& cache, const Tokens& tokens) {
  PageTable table;
  cache.reuse(table, tokens, size(tokens));
  cache.release(table.pages);
  return table.pages;
}

TEST(PageCache, MatchesWholePagesOfAPrefix) {
  PageCache cache(8, kTokensAPage);
  cache.release(compute(cache, {1, 2, 3, 4, 5}).pages);
  EXPECT_EQ(cache.pool().cached(), 2);
  EXPECT_EQ(hits(cache, {1, 2, 3, 4, 5, 6}), (Pages{0, 1}));
  EXPECT_EQ(hits(cache, {1, 2, 3, 9}), Pages{0});
  EXPECT_EQ(hits(cache, {1, 2, 3}), Pages{0});
  EXPECT_EQ(hits(cache, {2, 1, 3, 4}), Pages{});
  cache.audit({});
}

TEST(PageCache, TheSameTokensAfterAnotherPrefixAreAnotherPage) {
  PageCache cache(8, kTokensAPage);
  cache.release(compute(cache, {1, 2, 7, 7}).pages);
  cache.release(compute(cache, {3, 4}).pages);
  EXPECT_EQ(hits(cache, {3, 4, 7, 7}), Pages{2});
  EXPECT_EQ(hits(cache, {7, 7}), Pages{});
}

TEST(PageCache, EvictsTheOldestPrefixFromItsEnd) {
  PageCache cache(5, kTokensAPage);
  cache.release(compute(cache, {1, 1, 2, 2, 3, 3}).pages);
  cache.release(compute(cache, {4, 4, 5, 5}).pages);
  PageTable table;
  cache.grow(table, 4);
  EXPECT_EQ(table.pages, (Pages{2, 1}));
  EXPECT_EQ(hits(cache, {1, 1, 2, 2, 3, 3}), Pages{0});
  EXPECT_EQ(hits(cache, {4, 4, 5, 5}), (Pages{3, 4}));
  cache.audit(table.pages);
}

TEST(PageCache, APrefixComputedTwiceIsKeptOnce) {
  PageCache cache(8, kTokensAPage);
  const PageTable first = compute(cache, {1, 2, 3, 4});
  const Tokens tokens{1, 2, 3, 4, 5, 6};
  PageTable second;
  cache.grow(second, 6);
  EXPECT_EQ(cache.publish(second, tokens, 6), (Pages{2, 3}));
  EXPECT_EQ(second.pages, (Pages{0, 1, 4}));
  cache.audit({0, 1, 0, 1, 4, 2, 3});
  cache.release(first.pages);
  EXPECT_EQ(hits(cache, tokens), second.pages);
}

TEST(PageCache, ALateHitReplacesReservedPages) {
  PageCache cache(8, kTokensAPage);
  PageTable table;
  cache.grow(table, 5);
  cache.release(compute(cache, {1, 2, 3, 4}).pages);
  cache.reuse(table, Tokens{1, 2, 3, 4, 5}, 4);
  EXPECT_EQ(table.pages, (Pages{3, 4, 2}));
  EXPECT_EQ(table.indexed, 2);
  cache.audit(table.pages);
}

TEST(PageCache, OnlyPagesInUseAreSharedForNothing) {
  PageCache cache(8, kTokensAPage);
  cache.release(compute(cache, {1, 2, 3, 4}).pages);
  EXPECT_EQ(cache.shared_pages(Tokens{1, 2, 3, 4}, 4), 0);
  compute(cache, {1, 2});
  EXPECT_EQ(cache.shared_pages(Tokens{1, 2, 3, 4}, 4), 1);
}

}  // namespace
}  // namespace turbo
