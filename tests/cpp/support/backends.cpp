#include "support/backends.h"

#include <filesystem>

namespace turbo::test {
namespace {

std::filesystem::path program_folder() { return std::filesystem::read_symlink("/proc/self/exe").parent_path(); }

}  // namespace

std::string why_unavailable(BackendKind kind) {
  if (kind != BackendKind::cuda) return "";
  const CardSearch search = find_cards();
  if (search.cards.empty()) return search.problem;
  for (const auto& file : std::filesystem::directory_iterator(program_folder())) {
    if (file.path().filename().string().rfind("libturbo_cuda_", 0) == 0) return "";
  }
  return "this build has no CUDA library";
}

std::unique_ptr<Backend> open(BackendKind kind, int threads, const std::string& tuning_folder,
                              std::optional<Checks> checks) {
  BackendOptions options;
  options.kind = kind;
  options.checks = checks.value_or(checks_from_environment() == Checks::separate ? Checks::separate : Checks::on);
  options.threads = threads;
  options.tuning_folder = tuning_folder;
  options.library_folder = program_folder();
  return open_backend(options);
}

}  // namespace turbo::test
