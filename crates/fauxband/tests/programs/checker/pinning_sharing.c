/* Pages that several regions or several mappings have in common. */
#include "checker.h"

#include "dma.h"

#define LENGTH (4 * page_size())

SOLO(pinning, overlapping_regions_keep_the_same_pages) {
    size_t page = page_size(), shift = 2 * page + 7, common = page + 100;
    dma_begin();
    uint8_t *bytes = map_secluded(6 * page);
    struct ibv_mr *low = pin(bytes, shift + common), *high = pin(bytes + shift, 3 * page);
    map_pages(bytes, 6 * page, MAP_FIXED);

    uint8_t seen[common];
    dma_write_pattern(BY_RKEY, high, 0, high->length, 1);
    dma_read(BY_RKEY, low, shift, seen, common);
    take_pattern(seen, common, 1);
    unpin(low);
    verify_holds(high, 0, high->length, 1);
    unpin(high);
    expect_untouched(bytes, 6 * page);
}

SOLO(pinning, region_stays_pinned_when_those_that_overlap_it_are_deregistered) {
    size_t page = page_size();
    dma_begin();
    uint8_t *bytes = map_secluded(6 * page);
    struct ibv_mr *earlier = pin(bytes, 3 * page);
    struct ibv_mr *mr = pin_pattern(bytes + page + 1, 3 * page, 1);
    unpin(pin(bytes, 6 * page));
    unpin(earlier);
    verify_in_place(mr);
    map_pages(bytes, 6 * page, MAP_FIXED);
    verify_holds(mr, 0, mr->length, 1);
    expect_untouched(bytes, 6 * page);
}

SOLO(pinning, small_regions_within_one_page_keep_it) {
    dma_begin();
    uint8_t *bytes = map_secluded(page_size());
    struct ibv_mr *regions[] = {pin_pattern(bytes + 3, 1, 0), pin_pattern(bytes + 4, 77, 1),
                                pin_pattern(bytes + page_size() - 9, 9, 2)};
    OK(munmap(bytes, page_size()));
    map_pages(bytes, page_size(), MAP_FIXED_NOREPLACE);
    FOR_EACH(mr, regions) {
        verify_holds(*mr, 0, (*mr)->length, mr - regions);
        unpin(*mr);
    }
    expect_untouched(bytes, page_size());
}

SOLO(pinning, region_with_a_page_replaced_reaches_the_old_one_and_its_neighbours) {
    size_t page = page_size();
    dma_begin();
    uint8_t *bytes = map_secluded(3 * page);
    struct ibv_mr *mr = pin_pattern(bytes, 3 * page, 1);
    map_pages(bytes + page, page, MAP_FIXED);
    verify_holds(mr, 0, 3 * page, 1);
    dma_write_pattern(BY_RKEY, mr, 0, 3 * page, 2);
    unpin(mr);
    take_pattern(bytes, page, 2);
    take_pattern_from(bytes + 2 * page, page, 2, 2 * page);
    expect_untouched(bytes, 3 * page);
}

static void verify_second_view(int file) {
    uint8_t *first = map_file(file, LENGTH, READ_WRITE, MAP_SHARED);
    uint8_t *second = map_file(file, LENGTH, READ_WRITE, MAP_SHARED);
    OK(close(file));
    struct ibv_mr *mr = pin(first, LENGTH);
    map_pages(first, LENGTH, MAP_FIXED);
    verify_same_memory(mr, 0, second, LENGTH);
    unpin(mr);
    expect_untouched(first, LENGTH);
}

SOLO(pinning, key_of_an_unmapped_view_reaches_the_file_and_its_other_view) {
    dma_begin();
    verify_second_view(memory_file(LENGTH));
    verify_second_view(file_in("/dev/shm", LENGTH));
}

/* Write-back would lose track of such pages: writable_file_mapping_allowed in mm/gup.c. */
SOLO(pinning, shared_mapping_of_a_disk_file_is_not_pinned_for_writing) {
    uint8_t *bytes = map_file(disk_file(LENGTH), LENGTH, READ_WRITE, MAP_SHARED);
    CHECK_ERRNO(!try_pin(bytes, LENGTH, IBV_ACCESS_LOCAL_WRITE), EFAULT);
    unpin(MADE(try_pin(bytes, LENGTH, IBV_ACCESS_REMOTE_READ)));
}
