/* The model against Linux itself: io_uring pins its fixed buffers as ib_umem_get pins a region. */
#include "checker.h"

#include "model.h"

#include <linux/io_uring.h>
#include <sys/syscall.h>
#include <sys/uio.h>

/* One ring for each slot, with one entry and one buffer. */
static struct ring {
    int descriptor;
    struct io_uring_params layout;
    uint8_t *queues, *buffer;
    struct io_uring_sqe *entry;
} rings[PIN_SLOTS];

/* The bytes pass through it. */
static int file;

static void open_ring(struct ring *ring) {
    ring->descriptor = syscall(SYS_io_uring_setup, 1, &ring->layout);
    SKIP_UNLESS(ring->descriptor >= 0, "io_uring is not allowed");
    CHECK(ring->layout.features & IORING_FEAT_SINGLE_MMAP);
    ring->queues = map_file(ring->descriptor, page_size(), READ_WRITE, MAP_SHARED);
    ring->entry = (void *)MAPPED(
        mmap(NULL, sizeof *ring->entry, READ_WRITE, MAP_SHARED, ring->descriptor, IORING_OFF_SQES));
}

static _Atomic uint32_t *word(struct ring *ring, uint32_t offset) {
    return (_Atomic uint32_t *)(ring->queues + offset);
}

static void transfer(struct ring *ring, int opcode, size_t offset, size_t length) {
    const struct io_cqring_offsets *completions = &ring->layout.cq_off;
    *ring->entry = (struct io_uring_sqe){
        .opcode = opcode, .fd = file, .addr = (uintptr_t)ring->buffer + offset, .len = length};
    ++*word(ring, ring->layout.sq_off.tail);
    CHECK_EQ(syscall(SYS_io_uring_enter, ring->descriptor, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0),
             1);
    WAIT_UNTIL(*word(ring, completions->head) != *word(ring, completions->tail));
    struct io_uring_cqe *entries = (void *)(ring->queues + completions->cqes);
    CHECK_EQ(entries[*word(ring, completions->head) % ring->layout.cq_entries].res, length);
    ++*word(ring, completions->head);
}

static bool pin_slot(int slot, uint8_t *bytes, size_t length, bool is_writable) {
    CHECK(is_writable);
    rings[slot].buffer = bytes;
    return syscall(SYS_io_uring_register, rings[slot].descriptor, IORING_REGISTER_BUFFERS,
                   &(struct iovec){bytes, length}, 1) == 0;
}

static void unpin_slot(int slot) {
    OK(syscall(SYS_io_uring_register, rings[slot].descriptor, IORING_UNREGISTER_BUFFERS, NULL, 0));
}

static void write_slot(int slot, size_t offset, const uint8_t *bytes, size_t length) {
    CHECK_EQ(pwrite(file, bytes, length, 0), length);
    transfer(&rings[slot], IORING_OP_READ_FIXED, offset, length);
}

static void read_slot(int slot, size_t offset, uint8_t *bytes, size_t length) {
    transfer(&rings[slot], IORING_OP_WRITE_FIXED, offset, length);
    CHECK_EQ(pread(file, bytes, length, 0), length);
}

/* Older kernels refuse a buffer that is part file and part anonymous memory. */
static bool pins_mixed_mappings(void) {
    size_t page = page_size();
    uint8_t *bytes = map_pages(NULL, 2 * page, 0);
    MAPPED(mmap(bytes, page, READ_WRITE, MAP_SHARED | MAP_FIXED, file, 0));
    if (!pin_slot(0, bytes, 2 * page, true))
        return false;
    unpin_slot(0);
    return true;
}

SOLO(model, pins_of_linux_itself_behave_as_the_model_says) {
    file = memory_file(page_size());
    FOR_EACH(ring, rings)
        open_ring(ring);
    SKIP_UNLESS(pins_mixed_mappings(), "io_uring does not pin all that a card would");
    compare_with_model(&(struct pinner){false, pin_slot, unpin_slot, write_slot, read_slot});
}
