#include "checker.h"

#define EVERY_BYTE(value) (UINT64_C(0x0101010101010101) * (value))

size_t page_size(void) {
    return sysconf(_SC_PAGESIZE);
}

uint8_t *map_pages(void *address, size_t length, int flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS;
    uint8_t *bytes = mmap(address, length, PROT_READ | PROT_WRITE, flags, -1, 0);
    REQUIRE(bytes != MAP_FAILED, "cannot map %zu bytes at %p: %m", length, address);
    wipe(bytes, length);
    return bytes;
}

struct buffer buffer_create(struct ibv_pd *pd, size_t length) {
    uint8_t *mapping = map_pages(NULL, length + 2 * page_size(), 0);
    struct buffer buffer = {.bytes = mapping + page_size(), .length = length};
    if (pd)
        buffer_register(&buffer, pd, (uintptr_t)buffer.bytes, FULL_ACCESS);
    return buffer;
}

void buffer_destroy(struct buffer *buffer) {
    buffer_deregister(buffer);
    OK(munmap(buffer->bytes - page_size(), buffer->length + 2 * page_size()));
}

void buffer_register(struct buffer *buffer, struct ibv_pd *pd, uint64_t iova, unsigned access) {
    buffer_deregister(buffer);
    buffer->mr = MADE(ibv_reg_mr_iova2(pd, buffer->bytes, buffer->length, iova, access));
    buffer->iova = iova;
}

void buffer_deregister(struct buffer *buffer) {
    if (buffer->mr)
        OK(ibv_dereg_mr(buffer->mr));
    buffer->mr = NULL;
}

struct ibv_sge buffer_piece(const struct buffer *buffer, size_t offset, uint32_t length) {
    return (struct ibv_sge){buffer->iova + offset, length, buffer->mr->lkey};
}

struct region buffer_region(const struct buffer *buffer) {
    return (struct region){buffer->iova, buffer->mr->rkey};
}

static inline uint64_t pattern_word(uint64_t key, size_t index) {
    uint64_t word = (key * 0x100000001b3 + index + 1) * 0x9e3779b97f4a7c15;
    word ^= word >> 31;
    /* Flip the top bit of each byte that equals GUARD. */
    uint64_t difference = word ^ EVERY_BYTE(GUARD), low = EVERY_BYTE(0x7f);
    return word ^ ~(((difference & low) + low) | difference | low);
}

static uint8_t pattern_byte(uint64_t key, size_t position) {
    return pattern_word(key, position / 8) >> position % 8 * 8;
}

void fill_pattern_from(uint8_t *bytes, size_t length, uint64_t key, size_t position) {
    size_t done = 0;
    for (; done < length && (position + done) % 8; done++)
        bytes[done] = pattern_byte(key, position + done);
    for (; length - done >= 8; done += 8) {
        uint64_t word = htole64(pattern_word(key, (position + done) / 8));
        memcpy(bytes + done, &word, 8);
    }
    for (; done < length; done++)
        bytes[done] = pattern_byte(key, position + done);
}

static size_t first_difference(const uint8_t *left, const uint8_t *right, size_t length) {
    size_t index = 0;
    while (index + 1 < length && left[index] == right[index])
        index++;
    return index;
}

void take_pattern_from(uint8_t *bytes, size_t length, uint64_t key, size_t position) {
    uint8_t expected[4096];
    for (size_t done = 0; done < length; done += sizeof expected) {
        size_t chunk = length - done < sizeof expected ? length - done : sizeof expected;
        fill_pattern_from(expected, chunk, key, position + done);
        if (memcmp(bytes + done, expected, chunk) != 0) {
            size_t at = first_difference(bytes + done, expected, chunk);
            FAIL("byte %zu of the message is %#04x%s, expected %#04x", position + done + at,
                 bytes[done + at], bytes[done + at] == GUARD ? " (never written)" : "",
                 expected[at]);
        }
        wipe(bytes + done, chunk);
    }
}

void fill_pattern(uint8_t *bytes, size_t length, uint64_t key) {
    fill_pattern_from(bytes, length, key, 0);
}

void take_pattern(uint8_t *bytes, size_t length, uint64_t key) {
    take_pattern_from(bytes, length, key, 0);
}

void put_word(uint8_t *bytes, uint64_t value) {
    memcpy(bytes, &value, sizeof value);
}

uint64_t take_word(uint8_t *bytes) {
    uint64_t value;
    memcpy(&value, bytes, sizeof value);
    wipe(bytes, sizeof value);
    return value;
}

void wipe(uint8_t *bytes, size_t length) {
    memset(bytes, GUARD, length);
}

bool has_landed(const uint8_t *byte) {
    return __atomic_load_n(byte, __ATOMIC_ACQUIRE) != GUARD;
}

static void expect_guard(const uint8_t *base, ptrdiff_t offset, size_t length) {
    const uint8_t *bytes = base + offset;
    if (length == 0 || (bytes[0] == GUARD && memcmp(bytes, bytes + 1, length - 1) == 0))
        return;
    size_t at = bytes[0] == GUARD ? first_difference(bytes, bytes + 1, length - 1) + 1 : 0;
    FAIL("stray byte %#04x at offset %td from %p", bytes[at], offset + (ptrdiff_t)at, base);
}

void expect_untouched(const uint8_t *bytes, size_t length) {
    expect_guard(bytes, 0, length);
}

void expect_margins_intact(const struct buffer *buffer) {
    expect_guard(buffer->bytes, -(ptrdiff_t)page_size(), page_size());
    expect_guard(buffer->bytes, buffer->length, page_size());
}

void expect_clean(const struct buffer *buffer) {
    expect_untouched(buffer->bytes, buffer->length);
    expect_margins_intact(buffer);
}
