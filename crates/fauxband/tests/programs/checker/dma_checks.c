/* What cases ask of a region, in terms of the accesses in dma.c. */
#include "checker.h"

#include "dma.h"

/* Not from malloc, whose heap some cases lay out with care. */
static uint8_t *scratch(size_t length) {
    return map_untouched(length);
}

struct ibv_mr *pin(void *bytes, size_t length) {
    return MADE(try_pin(bytes, length, IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS));
}

struct ibv_mr *pin_pattern(void *bytes, size_t length, uint64_t key) {
    fill_pattern(bytes, length, key);
    return pin(bytes, length);
}

void expect_pattern(const uint8_t *bytes, size_t length, uint64_t key, size_t position) {
    uint8_t copy[KIB];
    for (size_t done = 0; done < length; done += sizeof copy) {
        size_t chunk = MIN(sizeof copy, length - done);
        take_pattern_from(memcpy(copy, bytes + done, chunk), chunk, key, position + done);
    }
}

void expect_zeros(const uint8_t *bytes, size_t length) {
    for (size_t i = 0; i < length; i++)
        REQUIRE(bytes[i] == 0, "byte %zu is %#04x, expected zero", i, bytes[i]);
}

void dma_write_pattern(enum route route, struct ibv_mr *mr, size_t offset, size_t length,
                       uint64_t key) {
    uint8_t *bytes = scratch(length);
    fill_pattern_from(bytes, length, key, offset);
    dma_write(route, mr, offset, bytes, length);
    OK(munmap(bytes, length));
}

void dma_expect_pattern(enum route route, struct ibv_mr *mr, size_t offset, size_t length,
                        uint64_t key) {
    uint8_t *bytes = scratch(length);
    dma_read(route, mr, offset, bytes, length);
    take_pattern_from(bytes, length, key, offset);
    OK(munmap(bytes, length));
}

void verify_holds(struct ibv_mr *mr, size_t offset, size_t length, uint64_t key) {
    dma_expect_pattern(BY_RKEY, mr, offset, length, key);
    dma_write_pattern(BY_RKEY, mr, offset, length, ~key);
    dma_expect_pattern(BY_LKEY, mr, offset, length, ~key);
    dma_write_pattern(BY_LKEY, mr, offset, length, key);
    dma_expect_pattern(BY_RKEY, mr, offset, length, key);
}

void verify_same_memory(struct ibv_mr *mr, size_t offset, uint8_t *view, size_t length) {
    uint8_t *kept = memcpy(scratch(length), view, length);
    for (enum route route = BY_RKEY; route <= BY_LKEY; route++) {
        uint64_t stored = random_key(), written = random_key();
        fill_pattern_from(view, length, stored, offset);
        dma_expect_pattern(route, mr, offset, length, stored);
        dma_write_pattern(route, mr, offset, length, written);
        take_pattern_from(view, length, written, offset);
    }
    memcpy(view, kept, length);
    OK(munmap(kept, length));
}

void verify_in_place(struct ibv_mr *mr) {
    verify_same_memory(mr, 0, mr->addr, mr->length);
}
