#include "turbo/backends/nccl/device_code.h"

#include <elf.h>

#include <array>
#include <cstring>
#include <fstream>
#include <optional>

namespace turbo::nccl {
namespace {

// nvcc's section is a run of containers, each a run of images: one for each architecture.
constexpr char kSectionName[] = ".nv_fatbin";
constexpr uint32_t kContainerMagic = 0xba55ed50;
constexpr uint16_t kPtx = 1, kMachineCode = 2;

struct Container {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t body_bytes;
};

struct Image {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t body_bytes;
  uint32_t unused[3];
  uint32_t architecture;

  bool runs_on(uint32_t card) const { return architecture <= card && (kind == kPtx || architecture / 10 == card / 10); }
};

// All zeros, past the end of the file.
template <class Record>
Record read(std::ifstream& file, uint64_t offset) {
  Record record{};
  return file.seekg(offset).read(reinterpret_cast<char*>(&record), sizeof record) ? record : Record{};
}

std::optional<Elf64_Shdr> find_kernels(std::ifstream& file) {
  const auto header = read<Elf64_Ehdr>(file, 0);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return {};
  const auto section = [&](int index) { return read<Elf64_Shdr>(file, header.e_shoff + index * sizeof(Elf64_Shdr)); };
  const uint64_t names = section(header.e_shstrndx).sh_offset;
  for (int index = 0; index < header.e_shnum; ++index) {
    const auto name = read<std::array<char, sizeof kSectionName>>(file, names + section(index).sh_name);
    if (std::memcmp(name.data(), kSectionName, name.size()) == 0) return section(index);
  }
  return {};
}

}  // namespace

bool lacks_code_for(const std::string& path, int architecture) {
  std::ifstream file(path, std::ios::binary);
  const auto kernels = find_kernels(file);
  if (!kernels) return false;
  bool has_code = false;
  for (uint64_t at = kernels->sh_offset; at < kernels->sh_offset + kernels->sh_size;) {
    const auto container = read<Container>(file, at);
    if (container.magic != kContainerMagic || container.header_bytes < sizeof container) return false;
    at += container.header_bytes;
    for (const uint64_t end = at + container.body_bytes; at < end;) {
      const auto image = read<Image>(file, at);
      if (image.header_bytes < sizeof image || image.body_bytes > end - at) return false;
      if (image.kind == kPtx || image.kind == kMachineCode) {
        if (image.runs_on(architecture)) return false;
        has_code = true;
      }
      at += image.header_bytes + image.body_bytes;
    }
  }
  return has_code;
}

}  // namespace turbo::nccl
