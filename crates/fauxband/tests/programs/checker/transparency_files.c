/* A registered mapping keeps its relation to its file. */
#include "checker.h"

#include "dma.h"

#define LENGTH (4 * page_size())

static void write_file(int file, uint64_t key) {
    uint8_t bytes[LENGTH];
    fill_pattern(bytes, LENGTH, key);
    CHECK_EQ(pwrite(file, bytes, LENGTH, 0), LENGTH);
}

static void expect_file(int file, uint64_t key) {
    uint8_t bytes[LENGTH];
    CHECK_EQ(pread(file, bytes, LENGTH, 0), LENGTH);
    take_pattern(bytes, LENGTH, key);
}

SOLO(transparency, shared_mapping_stays_one_with_its_file) {
    dma_begin();
    int files[] = {memory_file(LENGTH), file_in("/dev/shm", LENGTH)};
    FOR_EACH(file, files) {
        uint8_t *bytes = map_file(*file, LENGTH, READ_WRITE, MAP_SHARED);
        struct ibv_mr *mr = pin(bytes, LENGTH);
        write_file(*file, 1);
        verify_holds(mr, 0, LENGTH, 1);
        dma_write_pattern(BY_RKEY, mr, 0, LENGTH, 2);
        expect_file(*file, 2);
        verify_in_place(mr);
        unpin(mr);
        fill_pattern(bytes, LENGTH, 3);
        expect_file(*file, 3);
    }
}

SOLO(transparency, shared_anonymous_memory_stays_shared_with_a_child) {
    dma_begin();
    uint8_t *bytes = map_file(-1, LENGTH, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS);
    struct ibv_mr *mr = pin(bytes, LENGTH);
    dma_write_pattern(BY_RKEY, mr, 0, LENGTH, 1);
    pid_t child = fork_bound();
    if (child == 0) {
        take_pattern(bytes, LENGTH, 1);
        fill_pattern(bytes, LENGTH, 2);
        _exit(0);
    }
    expect_clean_exit(child);
    verify_holds(mr, 0, LENGTH, 2);
}

SOLO(transparency, read_only_key_sees_what_is_written_to_a_disk_file) {
    int file = disk_file(LENGTH);
    dma_begin();
    uint8_t *bytes = map_file(file, LENGTH, PROT_READ, MAP_SHARED);
    struct ibv_mr *mr = MADE(try_pin(bytes, LENGTH, IBV_ACCESS_REMOTE_READ));
    write_file(file, 1);
    dma_expect_pattern(BY_RKEY, mr, 0, LENGTH, 1);
    unpin(mr);
    write_file(file, 2);
    expect_pattern(bytes, LENGTH, 2, 0);
}

/* Leaves pattern 1 in the file, and pattern 2 in the mapping. */
static uint8_t *write_to_private_mapping(int file) {
    dma_begin();
    write_file(file, 1);
    uint8_t *bytes = map_file(file, LENGTH, READ_WRITE, MAP_PRIVATE);
    struct ibv_mr *mr = pin(bytes, LENGTH);
    verify_holds(mr, 0, LENGTH, 1);
    verify_in_place(mr);
    dma_write_pattern(BY_RKEY, mr, 0, LENGTH, 2);
    unpin(mr);
    return bytes;
}

SOLO(transparency, private_mapping_starts_as_its_file_and_never_changes_it) {
    int file = file_in("/var/tmp", LENGTH);
    take_pattern(write_to_private_mapping(file), LENGTH, 2);
    expect_file(file, 1);
}

SOLO(transparency, madv_dontneed_takes_a_private_mapping_back_to_its_file) {
    uint8_t *bytes = write_to_private_mapping(file_in("/var/tmp", LENGTH));
    OK(madvise(bytes, LENGTH, MADV_DONTNEED));
    take_pattern(bytes, LENGTH, 1);
}

SOLO(transparency, one_region_may_span_mappings_of_different_kinds) {
    size_t page = page_size();
    dma_begin();
    int file = memory_file(LENGTH);
    uint8_t *bytes = map_pages(NULL, LENGTH, 0), in_file[page];
    MAPPED(mmap(bytes + page, page, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0));
    MAPPED(mmap(bytes + 2 * page, page, READ_WRITE, MAP_PRIVATE | MAP_FIXED, file, page));
    struct ibv_mr *mr = pin(bytes, LENGTH);
    verify_in_place(mr);
    dma_write_pattern(BY_RKEY, mr, 0, LENGTH, 1);
    unpin(mr);
    expect_pattern(bytes, LENGTH, 1, 0);
    CHECK_EQ(pread(file, in_file, page, 0), page);
    take_pattern_from(in_file, page, 1, page);
    CHECK_EQ(pread(file, in_file, page, page), page);
    expect_untouched(in_file, page);
}
