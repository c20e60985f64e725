/*
 * Registered memory. Between transfers a buffer holds nothing but GUARD, as does an unregistered
 * page on each side of it. A case takes the patterns it expects, which restores GUARD there, and
 * then checks that the buffer is clean: so every stray byte is found.
 */
#pragma once

#define GUARD 0xa5
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND)

struct buffer {
    uint8_t *bytes;
    size_t length;
    struct ibv_mr *mr;
    uint64_t iova;
};

/* What a remote side needs to reach a buffer or a window. */
struct region {
    uint64_t address;
    uint64_t rkey;
};

size_t page_size(void);
/* With flags of 0, `address` is only a hint. */
uint8_t *map_pages(void *address, size_t length, int flags);

/* A null `pd` leaves the buffer unregistered. */
struct buffer buffer_create(struct ibv_pd *pd, size_t length);
void buffer_destroy(struct buffer *buffer);
/* Replaces the buffer's registration, if it has one. */
void buffer_register(struct buffer *buffer, struct ibv_pd *pd, uint64_t iova, unsigned access);
void buffer_deregister(struct buffer *buffer);
struct ibv_sge buffer_piece(const struct buffer *buffer, size_t offset, uint32_t length);
struct region buffer_region(const struct buffer *buffer);

/* Each key names an endless stream of bytes, none of which is GUARD. */
void fill_pattern(uint8_t *bytes, size_t length, uint64_t key);
void take_pattern(uint8_t *bytes, size_t length, uint64_t key);
void fill_pattern_from(uint8_t *bytes, size_t length, uint64_t key, size_t position);
void take_pattern_from(uint8_t *bytes, size_t length, uint64_t key, size_t position);
void put_word(uint8_t *bytes, uint64_t value);
uint64_t take_word(uint8_t *bytes);
void wipe(uint8_t *bytes, size_t length);
bool has_landed(const uint8_t *byte);

void expect_untouched(const uint8_t *bytes, size_t length);
void expect_margins_intact(const struct buffer *buffer);
void expect_clean(const struct buffer *buffer);
