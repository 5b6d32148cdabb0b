#include "comm/cpu/private_segments.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <span>
#include <string_view>
#include <utility>

#include "core/base/status.h"

namespace sluice {
namespace {

int GetPrivateSegment(key_t key, size_t bytes, int flags) {
  return shmget(key, bytes, flags & ~(S_IRWXG | S_IRWXO));
}

// A size or an address from the library's dynamic section, or 0.
Elf64_Xword DynamicEntry(const link_map& library, Elf64_Sxword tag) {
  const Elf64_Dyn* entry = library.l_ld;
  while (entry->d_tag != tag && entry->d_tag != DT_NULL) ++entry;
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

template <typename T>
T* At(Elf64_Addr address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Where the library keeps the address of a function that it imports, or 0.
Elf64_Addr ImportSlot(const link_map& library, std::string_view function) {
  const auto* symbols = At<const Elf64_Sym>(DynamicEntry(library, DT_SYMTAB));
  const auto* names = At<const char>(DynamicEntry(library, DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const std::span relocations(At<const Elf64_Rela>(DynamicEntry(library, table)),
                                DynamicEntry(library, bytes) / sizeof(Elf64_Rela));
    for (const Elf64_Rela& relocation : relocations) {
      if (function == names + symbols[ELF64_R_SYM(relocation.r_info)].st_name)
        return library.l_addr + relocation.r_offset;
    }
  }
  return 0;
}

}  // namespace

absl::Status KeepUcxSegmentsPrivate(void* ucc) {
  Dl_info info{};
  void* library = nullptr;
  const bool found = dladdr1(dlsym(ucc, "ucs_sysv_alloc"), &info, &library, RTLD_DL_LINKMAP) != 0;
  const Elf64_Addr slot = found ? ImportSlot(*static_cast<link_map*>(library), "shmget") : 0;
  const size_t page = getpagesize();
  if (slot == 0 || mprotect(At<void>(slot - slot % page), page, PROT_READ | PROT_WRITE) != 0)
    return Failed("cannot keep other users out of the shared memory of this process's UCX");
  *At<decltype(&GetPrivateSegment)>(slot) = GetPrivateSegment;
  return absl::OkStatus();
}

}  // namespace sluice
