#include "checker.h"

#include "mappings.h"

#include <linux/capability.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>

uint8_t *map_secluded(size_t length) {
    static size_t used;
    /* AddressSanitizer keeps the lower addresses for itself. */
    uintptr_t base = is_sanitized() ? UINT64_C(3) << 44 : UINT64_C(1) << 37;
    uint8_t *bytes = map_pages((void *)(base + used), length, 0);
    used += roundup(length, MIB) + MIB;
    return bytes;
}

uint8_t *map_untouched(size_t length) {
    return map_file(-1, length, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
}

uint8_t *map_file(int file, size_t length, int protection, int flags) {
    return MAPPED(mmap(NULL, length, protection, flags, file, 0));
}

uint8_t *page_of(const void *byte) {
    return (uint8_t *)((uintptr_t)byte / page_size() * page_size());
}

static int filled(int file, size_t length) {
    uint8_t *bytes = map_pages(NULL, length, 0);
    CHECK_EQ(pwrite(file, bytes, length, 0), length);
    OK(munmap(bytes, length));
    return file;
}

int memory_file(size_t length) {
    return filled(SYS(memfd_create("checker", MFD_CLOEXEC)), length);
}

int file_in(const char *directory, size_t length) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/checker-XXXXXX", directory);
    int file = SYS(mkostemp(path, O_CLOEXEC));
    OK(unlink(path));
    return filled(file, length);
}

int disk_file(size_t length) {
    struct statfs system;
    OK(statfs("/var/tmp", &system));
    SKIP_UNLESS(system.f_type != TMPFS_MAGIC, "/var/tmp is not on a disk");
    return file_in("/var/tmp", length);
}

bool is_mapped(const void *byte) {
    unsigned char state;
    return mincore(page_of(byte), 1, &state) == 0;
}

/* The kernel makes the access, so that a refusal is an error and not a signal. */
static bool passes_through_pipe(const void *from, void *to) {
    int ends[2];
    OK(pipe(ends));
    bool passed = write(ends[1], from, 1) == 1 && read(ends[0], to, 1) == 1;
    CHECK(passed || errno == EFAULT);
    OK(close(ends[0]));
    OK(close(ends[1]));
    return passed;
}

bool may_read(const void *byte) {
    uint8_t copy;
    return passes_through_pipe(byte, &copy);
}

bool may_write(void *byte) {
    return passes_through_pipe(byte, byte);
}

size_t resident_pages(void *bytes, size_t length) {
    size_t pages = length / page_size(), resident = 0;
    unsigned char *states = MADE(calloc(pages, 1));
    OK(mincore(bytes, length, states));
    for (size_t i = 0; i < pages; i++)
        resident += states[i] & 1;
    free(states);
    return resident;
}

size_t kibibytes_in(const char *path, const char *field) {
    char line[256];
    FILE *file = MADE(fopen(path, "re"));
    do
        MADE(fgets(line, sizeof line, file));
    while (strncmp(line, field, strlen(field)) != 0);
    OK(fclose(file));
    return strtoull(line + strlen(field) + 1, NULL, 10);
}

void limit_locked_memory(size_t bytes) {
    REQUIRE(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}) == 0,
            "this case needs `ulimit -l` of %zu or more", bytes / KIB);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    OK(syscall(SYS_capget, &header, sets));
    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    OK(syscall(SYS_capset, &header, sets));
}
