/* A small buffer that is registered again and again stays in the page file, and does no harm. */
#include "checker.h"

#include "dma.h"

#include <inttypes.h>

#define LENGTH (4 * page_size())

enum { OLD = 1, NEW };

static bool is_in_page_file(const uint8_t *byte) {
    char line[PATH_MAX + 100];
    uintptr_t start, end;
    FILE *maps = MADE(fopen("/proc/self/maps", "re"));
    do {
        MADE(fgets(line, sizeof line, maps));
        CHECK_EQ(sscanf(line, "%" SCNxPTR "-%" SCNxPTR, &start, &end), 2);
    } while (end <= (uintptr_t)byte);
    OK(fclose(maps));
    return start <= (uintptr_t)byte && strstr(line, "fauxband-pages");
}

/* It holds OLD, and has no region. */
static uint8_t *kept_buffer(void) {
    uint8_t *bytes = map_secluded(LENGTH);
    for (int round = 0; round < 3; round++)
        unpin(pin_pattern(bytes, LENGTH, OLD));
    CHECK(is_in_page_file(bytes));
    return bytes;
}

static void verify_next_region(uint8_t *bytes, size_t length) {
    struct ibv_mr *mr = pin(bytes, length);
    verify_in_place(mr);
    unpin(mr);
}

SOLO(pinning, child_has_a_snapshot_of_a_kept_buffer) {
    int go[2];
    char token;
    dma_begin();
    uint8_t *bytes = kept_buffer();
    OK(pipe(go));
    pid_t child = fork_bound();
    if (child == 0) {
        CHECK_EQ(read(go[0], &token, 1), 1);
        take_pattern(bytes, LENGTH, OLD);
        _exit(0);
    }
    expect_pattern(bytes, LENGTH, OLD, 0);
    fill_pattern(bytes, LENGTH, NEW);
    CHECK_EQ(write(go[1], "", 1), 1);
    expect_clean_exit(child);
    verify_next_region(bytes, LENGTH);
    take_pattern(bytes, LENGTH, NEW);
}

SOLO(pinning, madv_dontneed_gives_zeros_in_a_kept_buffer) {
    size_t half = LENGTH / 2;
    dma_begin();
    uint8_t *bytes = kept_buffer();
    OK(madvise(bytes + half, half, MADV_DONTNEED));
    expect_zeros(bytes + half, half);
    verify_next_region(bytes, LENGTH);
    take_pattern(bytes, half, OLD);
    expect_zeros(bytes + half, half);
}

SOLO(pinning, kept_buffer_grows_with_zeros) {
    dma_begin();
    uint8_t *bytes = kept_buffer(), *other = kept_buffer();
    bytes = MAPPED(mremap(bytes, LENGTH, 2 * LENGTH, 0));
    expect_zeros(bytes + LENGTH, LENGTH);
    verify_next_region(bytes, 2 * LENGTH);
    take_pattern(bytes, LENGTH, OLD);
    wipe(bytes + LENGTH, LENGTH);
    take_pattern(other, LENGTH, OLD);
}

SOLO(pinning, kept_buffer_parts_from_its_address_when_mremap_moves_it) {
    dma_begin();
    uint8_t *bytes = kept_buffer(), *moved = map_secluded(LENGTH);
    MAPPED(mremap(bytes, LENGTH, LENGTH, MREMAP_MAYMOVE | MREMAP_FIXED, moved));
    map_pages(bytes, LENGTH, MAP_FIXED_NOREPLACE);
    verify_next_region(bytes, LENGTH);
    verify_next_region(moved, LENGTH);
    expect_untouched(bytes, LENGTH);
    take_pattern(moved, LENGTH, OLD);
}

SOLO(pinning, region_at_the_address_of_an_unmapped_kept_buffer_has_the_new_pages) {
    dma_begin();
    uint8_t *bytes = kept_buffer();
    for (int round = 0; round < 3; round++) {
        OK(munmap(bytes, LENGTH));
        MAPPED(mmap(bytes, LENGTH, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
        verify_next_region(bytes, LENGTH);
        expect_zeros(bytes, LENGTH);
        wipe(bytes, LENGTH);
    }
}

SOLO(pinning, old_key_of_a_kept_buffer_reaches_nothing) {
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
    FOR_EACH(opcode, opcodes) {
        struct end *end = LOOPBACK();
        uint8_t *bytes = kept_buffer();
        struct ibv_mr *mr = pin(bytes, LENGTH);
        struct region old = {(uintptr_t)bytes, mr->rkey};
        /* Whatever remembers a key now knows this one. */
        PERFORM(end, .opcode = IBV_WR_RDMA_READ, .length = KIB, .remote = &old);
        take_pattern(end->local.bytes, KIB, OLD);
        unpin(mr);
        POST(end, .opcode = *opcode, .length = KIB, .remote = &old);
        expect_sent(end, 0, IBV_WC_REM_ACCESS_ERR);
        expect_clean(&end->local);
        take_pattern(bytes, LENGTH, OLD);
    }
}

SOLO(pinning, kept_buffer_leaves_the_page_file_when_the_device_is_closed) {
    uint8_t *bytes = kept_buffer();
    adapter_close();
    for (size_t offset = 0; offset < LENGTH; offset += page_size())
        CHECK(!is_in_page_file(bytes + offset));
    take_pattern(bytes, LENGTH, OLD);
}
