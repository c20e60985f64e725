/* Memory of every kind behaves as it did, while it is registered and afterwards. */
#include "checker.h"

#include "dma.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#define LENGTH (4 * page_size())

/* Registers all but a few bytes at each end, which share their pages with the region. */
static void verify_round_trip(uint8_t *bytes, size_t length) {
    enum { MARGIN = 11 };
    size_t inner = length - 2 * MARGIN;
    fill_pattern(bytes, length, 1);
    struct ibv_mr *mr = pin(bytes + MARGIN, inner);
    expect_pattern(bytes, length, 1, 0);
    verify_in_place(mr);
    fill_pattern(bytes, length, 2);
    dma_write_pattern(BY_RKEY, mr, 0, inner, 3);
    unpin(mr);
    take_pattern(bytes, MARGIN, 2);
    take_pattern(bytes + MARGIN, inner, 3);
    take_pattern_from(bytes + MARGIN + inner, MARGIN, 2, MARGIN + inner);
}

SOLO(transparency, static_and_thread_local_data_can_be_registered) {
    static uint8_t initialised[9000] = {1}, zeroed[9000];
    static __thread uint8_t of_thread[100];
    dma_begin();
    verify_round_trip(initialised, sizeof initialised);
    verify_round_trip(zeroed, sizeof zeroed);
    verify_round_trip(of_thread, sizeof of_thread);
}

SOLO(transparency, constants_and_code_can_be_registered_for_reading) {
    static const uint8_t constant[64] = "in a read-only segment";
    const uint8_t *places[] = {constant, (const uint8_t *)verify_round_trip};
    dma_begin();
    FOR_EACH(place, places) {
        uint8_t seen[sizeof constant];
        struct ibv_mr *mr = MADE(try_pin(*place, sizeof seen, IBV_ACCESS_REMOTE_READ));
        dma_read(BY_RKEY, mr, 0, seen, sizeof seen);
        OK(memcmp(seen, *place, sizeof seen));
        CHECK(!may_write((void *)*place));
        verify_round_trip(seen, sizeof seen);
        unpin(mr);
        CHECK(!may_write((void *)*place));
    }
}

/* The small buffer shares its page with the frames of the calls that register it. */
static void *verify_stack(void *unused) {
    uint8_t *large = __builtin_alloca(100 * KIB), *small = __builtin_alloca(64);
    verify_round_trip(small, 64);
    verify_round_trip(large, 100 * KIB);
    return unused;
}

SOLO(transparency, buffers_on_the_main_stack_can_be_registered) {
    dma_begin();
    verify_stack(NULL);
}

SOLO(transparency, buffers_on_the_stack_of_a_thread_can_be_registered) {
    pthread_t thread;
    dma_begin();
    OK(pthread_create(&thread, NULL, verify_stack, NULL));
    OK(pthread_join(thread, NULL));
}

static __attribute__((noinline)) void use_stack(size_t length) {
    uint8_t frame[length];
    fill_pattern(frame, length, 1);
    take_pattern(frame, length, 1);
}

SOLO(transparency, main_stack_grows_below_a_region) {
    uint8_t deepest[MIB];
    dma_begin();
    struct ibv_mr *mr = pin_pattern(deepest, sizeof deepest, 2);
    use_stack(MIB / 2);
    unpin(mr);
    use_stack(MIB);
    take_pattern(deepest, sizeof deepest, 2);
}

SOLO(transparency, realloc_keeps_the_bytes_of_a_registered_block) {
    const size_t sizes[] = {100, 5000, 300 * KIB, 2 * MIB};
    FOR_EACH(size, sizes) {
        for (int deregisters_first = 0; deregisters_first < 2; deregisters_first++) {
            note("%zu bytes", *size);
            uint8_t *block = MADE(malloc(*size));
            fill_pattern(block, *size, 1);
            struct ibv_mr *mr = pin(block + *size / 4, *size / 2);
            if (deregisters_first)
                unpin(mr);
            block = MADE(realloc(block, 5 * *size));
            fill_pattern_from(block + *size, 4 * *size, 1, *size);
            if (!deregisters_first)
                unpin(mr);
            take_pattern(block, 5 * *size, 1);
            free(block);
        }
    }
}

SOLO(transparency, allocator_goes_on_using_the_pages_round_a_region) {
    enum { BLOCKS = 60, BYTES = 300 };
    uint8_t *blocks[BLOCKS];
    struct ibv_mr *regions[BLOCKS / 3];
    dma_begin();
    for (int i = 0; i < BLOCKS; i++)
        fill_pattern(blocks[i] = MADE(malloc(BYTES)), BYTES, i);
    for (int i = 0; i < BLOCKS; i += 3)
        regions[i / 3] = pin(blocks[i], BYTES);
    for (int i = 0; i < BLOCKS; i += 3) {
        blocks[i + 1] = MADE(realloc(blocks[i + 1], 3 * BYTES));
        free(blocks[i + 2]);
        expect_zeros(blocks[i + 2] = MADE(calloc(1, BYTES)), BYTES);
    }
    for (int i = 0; i < BLOCKS; i += 3) {
        verify_in_place(regions[i / 3]);
        unpin(regions[i / 3]);
        take_pattern(blocks[i], BYTES, i);
        take_pattern(blocks[i + 1], BYTES, i + 1);
    }
    FOR_EACH(block, blocks)
        free(*block);
}

/* mremap resizes only what the kernel takes for one mapping. */
SOLO(transparency, partly_registered_mapping_can_be_resized_as_a_whole) {
    for (int deregisters_first = 0; deregisters_first < 2; deregisters_first++) {
        uint8_t *bytes = map_untouched(LENGTH);
        fill_pattern(bytes, LENGTH, 1);
        struct ibv_mr *mr = pin(bytes + page_size(), page_size());
        if (deregisters_first)
            unpin(mr);
        bytes = MAPPED(mremap(bytes, LENGTH, 2 * LENGTH, MREMAP_MAYMOVE));
        if (!deregisters_first)
            unpin(mr);
        take_pattern(bytes, LENGTH, 1);
        expect_zeros(bytes + LENGTH, LENGTH);
    }
}

SOLO(transparency, madv_dontneed_gives_zeros) {
    for (int deregisters_first = 0; deregisters_first < 2; deregisters_first++) {
        uint8_t *bytes = map_pages(NULL, LENGTH, 0);
        struct ibv_mr *mr = pin(bytes + page_size() + 1, page_size());
        if (deregisters_first)
            unpin(mr);
        OK(madvise(bytes, LENGTH, MADV_DONTNEED));
        expect_zeros(bytes, LENGTH);
        if (!deregisters_first)
            unpin(mr);
        expect_zeros(bytes, LENGTH);
    }
}

static void verify_huge_pages(uint8_t *bytes, size_t length) {
    dma_begin();
    verify_round_trip(bytes + length / 2 - 5000, 10000);
    verify_round_trip(bytes, length);
    OK(munmap(bytes, length));
}

SOLO(transparency, transparent_huge_pages_can_be_registered) {
    enum { HUGE = 2 * MIB };
    uint8_t *bytes = (uint8_t *)roundup((uintptr_t)map_untouched(3 * HUGE), HUGE);
    size_t before = kibibytes_in("/proc/self/smaps_rollup", "AnonHugePages");
    SKIP_UNLESS(madvise(bytes, 2 * HUGE, MADV_HUGEPAGE) == 0, "the kernel has no such pages");
    wipe(bytes, 2 * HUGE);
    SKIP_UNLESS(kibibytes_in("/proc/self/smaps_rollup", "AnonHugePages") > before,
                "the machine gave no transparent huge page");
    verify_huge_pages(bytes, 2 * HUGE);
}

SOLO(transparency, reserved_huge_pages_can_be_registered) {
    size_t length = kibibytes_in("/proc/meminfo", "Hugepagesize") * KIB;
    void *bytes = mmap(NULL, length, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB, -1, 0);
    SKIP_UNLESS(bytes != MAP_FAILED, "the machine has no huge page reserved (vm.nr_hugepages)");
    verify_huge_pages(bytes, length);
}

/* Only a locked range refuses to be discarded. */
static void verify_stays_locked(uint8_t *bytes) {
    struct ibv_mr *mr = pin_pattern(bytes, LENGTH, 1);
    CHECK_ERRNO(madvise(bytes, LENGTH, MADV_DONTNEED) < 0, EINVAL);
    verify_in_place(mr);
    unpin(mr);
    CHECK_ERRNO(madvise(bytes, LENGTH, MADV_DONTNEED) < 0, EINVAL);
    take_pattern(bytes, LENGTH, 1);
}

SOLO(transparency, memory_stays_locked_by_mlock) {
    SKIP_UNLESS(!is_sanitized(), "AddressSanitizer ignores mlock");
    dma_begin();
    uint8_t *bytes = map_untouched(LENGTH);
    OK(mlock(bytes, LENGTH));
    verify_stays_locked(bytes);
}

SOLO(transparency, memory_stays_locked_by_mlockall) {
    SKIP_UNLESS(has_glibc_allocator(), "this allocator maps more than a user may lock");
    limit_locked_memory(8 * MIB);
    dma_begin();
    OK(mlockall(MCL_FUTURE));
    verify_stays_locked(map_untouched(LENGTH));
}

/* Unlike a card, which faults every page in. */
SOLO(transparency, untouched_memory_does_not_become_resident) {
    enum { SPARSE = 256 * MIB };
    size_t few = 8 * MIB / page_size();
    dma_begin();
    uint8_t *bytes = map_untouched(SPARSE);
    fill_pattern_from(bytes + SPARSE / 2, 100, 1, SPARSE / 2);
    struct ibv_mr *mr = pin(bytes, SPARSE);
    verify_holds(mr, SPARSE / 2, 100, 1);
    CHECK_LE(resident_pages(bytes, SPARSE), few);
    pid_t child = fork_bound();
    if (child == 0)
        _exit(resident_pages(bytes, SPARSE) > few);
    expect_clean_exit(child);
    unpin(mr);
    CHECK_LE(resident_pages(bytes, SPARSE), few);
    expect_zeros(bytes, LENGTH);
    take_pattern_from(bytes + SPARSE / 2, 100, 1, SPARSE / 2);
}

/* Libraries watch their registered memory this way. Only a watched range can be filled. */
SOLO(transparency, userfaultfd_goes_on_watching_registered_memory) {
    dma_begin();
    int watcher = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
    SKIP_UNLESS(watcher >= 0, "userfaultfd is not allowed");
    uint8_t *bytes = map_pages(NULL, LENGTH, 0);
    struct uffdio_register watch = {{(uintptr_t)bytes, LENGTH}, UFFDIO_REGISTER_MODE_MISSING, 0};
    OK(ioctl(watcher, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}));
    OK(ioctl(watcher, UFFDIO_REGISTER, &watch));
    verify_round_trip(bytes, LENGTH);
    OK(madvise(bytes, LENGTH, MADV_DONTNEED));
    OK(ioctl(watcher, UFFDIO_ZEROPAGE, &(struct uffdio_zeropage){.range = watch.range}));
}
