/*
 * Looking at memory through its keys. A second process, on node2, makes the remote accesses on
 * request, so that a SOLO case reads as the story of one process's memory.
 */
#pragma once

#include "mappings.h"

/* Starts that process and connects to it. */
void dma_begin(void);

struct ibv_mr *try_pin(const void *bytes, size_t length, unsigned access);
struct ibv_mr *pin(void *bytes, size_t length);
/* Fills the bytes with a pattern first. */
struct ibv_mr *pin_pattern(void *bytes, size_t length, uint64_t key);
void unpin(struct ibv_mr *mr);

/* Offsets count from the region's first byte. */
enum route { BY_RKEY, BY_LKEY };
void dma_write(enum route, struct ibv_mr *mr, size_t offset, const uint8_t *bytes, size_t length);
void dma_read(enum route, struct ibv_mr *mr, size_t offset, uint8_t *bytes, size_t length);

/* The other process adds one to the region's first word until it is stopped, and says how often. */
void dma_start_adding(struct ibv_mr *mr);
uint64_t dma_stop_adding(void);

/* Unlike take_pattern, it only reads. */
void expect_pattern(const uint8_t *bytes, size_t length, uint64_t key, size_t position);
void expect_zeros(const uint8_t *bytes, size_t length);
/* A region holds its pattern from its first byte on, so `offset` is the position in both. */
void dma_write_pattern(enum route, struct ibv_mr *mr, size_t offset, size_t length, uint64_t key);
void dma_expect_pattern(enum route, struct ibv_mr *mr, size_t offset, size_t length, uint64_t key);

/* These bytes of the region hold the pattern, and take writes by both keys. They hold it after. */
void verify_holds(struct ibv_mr *mr, size_t offset, size_t length, uint64_t key);
/* These bytes of the region are those at `view`, both ways and by both keys. They are kept. */
void verify_same_memory(struct ibv_mr *mr, size_t offset, uint8_t *view, size_t length);
/* The same for a whole region and its own addresses. */
void verify_in_place(struct ibv_mr *mr);
